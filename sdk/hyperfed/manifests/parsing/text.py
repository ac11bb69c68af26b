"""Decodes a manifest file piece by piece. It refuses bad bytes instead of guessing at them."""

import codecs
import io
import re
from typing import IO

from hyperfed.manifests.parsing import limits
from hyperfed.manifests.parsing.tree import LimitError, fault_at

_CHUNK = 64 * 1024
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Bytes that can't be decoded become lone surrogates, so that their line can be told.
_UNREADABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff]")


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if head[:2].count(0) == 1:
        return "utf-16-le" if head[0] else "utf-16-be"
    return "utf-8"


class TextStream:
    """A file's text from its start, with plain line feeds and no byte-order marks."""

    def __init__(self, file: IO[bytes]) -> None:
        file.seek(0)
        decoder = codecs.getincrementaldecoder(_encoding(file.read(4)))("surrogateescape")
        file.seek(0)
        self._file = file
        self._decoder = io.IncrementalNewlineDecoder(decoder, translate=True)
        self._line = 1
        self._last = "\n"
        self._object_text = 0

    def object_done(self) -> None:
        self._object_text = 0

    def read(self, size: int = 0) -> str:
        # A parser holds a whole scalar before anything can measure it, so its input is bounded.
        if self._object_text > limits.MAX_OBJECT_TEXT:
            hint = f"its text alone is over {limits.MAX_OBJECT_TEXT // limits.MIB} MiB"
            raise LimitError(self._line, limits.OBJECT_TOO_LARGE, hint)
        size = min(size, limits.MAX_OBJECT_TEXT - self._object_text)
        data = self._file.read(max(size, _CHUNK))
        try:
            text = self._decoder.decode(data, final=not data)
        except UnicodeError:
            raise fault_at(0, "the file is neither UTF-8 nor UTF-16 text") from None
        if bad := _UNREADABLE.search(text):
            line = self._line + text.count("\n", 0, bad.start())
            if bad[0] < " ":
                raise fault_at(line, "a control character is not allowed", "is this a text file?")
            raise fault_at(line, "this is not UTF-8 text", "save the file as UTF-8")
        # Files that were joined with `cat` have their marks at the starts of later lines.
        text = (self._last + text).replace("\n\ufeff", "\n")[1:]
        self._last = text[-1:] or self._last
        self._line += text.count("\n")
        self._object_text += len(text)
        return text if text or not data else self.read(size)
