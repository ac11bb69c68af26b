"""States what a bundle may hold, and how it is named."""

import re

MIB = 1 << 20
MAX_CONTENT_BYTES = 200 * MIB
"""The sizes of its files together, before compression."""
MAX_ENTRIES = 50_000
"""Its files, folders and links together."""
MAX_ARCHIVE_BYTES = 256 * MIB
"""The archive itself, which has a header for each entry and may not compress at all."""
MAX_PATH_BYTES = 4000
"""A little under Linux's limit, which leaves room for the folder that it is unpacked in."""
CHUNK_BYTES = 256 << 10
"""How much of an archive is sent in one message."""
UPLOAD_SECONDS = 3600
"""How long an upload may take."""

_DIGEST = re.compile("sha256:[0-9a-f]{64}")
DIGEST_FORM = "sha256: and 64 lower-case hex digits"


def is_digest(text: str) -> bool:
    return bool(_DIGEST.fullmatch(text))


def size_text(size: int) -> str:
    bits, unit = (30, "GiB") if size >> 30 else (20, "MiB") if size >> 20 else (10, "KiB")
    return f"{size / (1 << bits):.1f} {unit}"
