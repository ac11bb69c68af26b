"""Splits a container's log into whole lines, and tracks the position from which to resume it."""

from datetime import UTC, datetime

LONGEST_LINE = 16 << 10
"""A longer line is sent in pieces, so output without newlines is never buffered for long."""
_EVERY = 1 << 40


def _instant(stamp: bytes) -> tuple[datetime, int]:
    """A time and its nanoseconds, which `datetime` lacks. Kubelets write their own time zone."""
    text = stamp.decode(errors="replace")
    try:
        second = datetime.fromisoformat(text).replace(microsecond=0).astimezone(UTC)
    except (ValueError, OverflowError):
        return datetime.fromtimestamp(0, UTC), 0
    rest = text.partition(".")[2]
    digits = rest[: len(rest) - len(rest.lstrip("0123456789"))]
    return second, int(digits[:9].ljust(9, "0"))


def last_time(text: bytes) -> int:
    """The time of a log's last line, or of a position, in nanoseconds. 0 if it has none."""
    end = len(text) - 1
    # A kubelet may end a log with a message of its own, which has no time.
    for _ in range(3):
        start = text.rfind(b"\n", 0, max(end, 0)) + 1
        if stamp := _stamp_of(text[start : start + 40]):
            second, nanoseconds = _instant(stamp)
            return max(int(second.timestamp()) * 10**9 + nanoseconds, 0)
        end = start - 1
    return 0


class Lines:
    """Kubernetes resumes a log only at a whole second, so what it repeats is dropped here.

    A position is the last line's time, and how many lines had that time.
    """

    def __init__(self, position: str = "") -> None:
        stamp, _, count = position.partition(" ")
        self._stamp, self._count = stamp.encode(), int(count[:15]) if count.isdecimal() else 0
        self.rewind()

    @property
    def position(self) -> str:
        return f"{self._stamp.decode()} {self._count}" if self._stamp else ""

    @property
    def since(self) -> str:
        """Where the next request is to start."""
        return f"{_instant(self._stamp)[0]:%Y-%m-%dT%H:%M:%S}Z" if self._stamp else ""

    def rewind(self) -> None:
        """Call this before feeding the bytes of a new request."""
        self._partial, self._seen, self._repeating = b"", 0, bool(self._stamp)

    def skip_present_time(self) -> None:
        self._count = _EVERY

    def finish(self) -> bytes:
        """Return the last line of a log that ended without a newline."""
        return self.feed(b"\n") if self._partial else b""

    def feed(self, data: bytes) -> bytes:
        *whole, rest = (self._partial + data).split(b"\n")
        lines: list[bytes] = []
        for line in whole:
            lines.append(_cut(line, lines) if len(line) > LONGEST_LINE else line)
        self._partial = _cut(rest, lines)
        return b"".join(filter(None, map(self._take, lines)))

    def _take(self, line: bytes) -> bytes:
        if not (stamp := _stamp_of(line)):
            # A kubelet's own error message, or the rest of a line whose start was rotated away.
            return b"" if self._repeating else b"%s %s\n" % (self._stamp or b"-", line)
        if self._repeating:
            self._seen += stamp == self._stamp
            repeated = self._seen <= self._count if stamp == self._stamp else False
            if repeated or _instant(stamp) < _instant(self._stamp):
                return b""
            self._repeating = False
        self._stamp, self._count = stamp, self._count + 1 if stamp == self._stamp else 1
        return line + b"\n"


def _stamp_of(line: bytes) -> bytes:
    stamp = line[:40].partition(b" ")[0]
    return stamp if stamp[10:11] == b"T" and stamp[:4].isdigit() and stamp.isascii() else b""


def _cut(line: bytes, pieces: list[bytes]) -> bytes:
    """Moves the start of a long line to `pieces`, and gives the rest the same time."""
    while len(line) > LONGEST_LINE:
        end = LONGEST_LINE
        while end > LONGEST_LINE - 3 and line[end] & 0xC0 == 0x80:  # Within a UTF-8 character.
            end -= 1
        pieces.append(line[:end])
        line = (_stamp_of(line) + b" ").lstrip() + line[end:]
    return line
