"""Judges and shows the paths in a bundle, which may be any bytes."""


def shown(path: bytes) -> str:
    """Return a path as text in which no character controls a terminal."""
    text = path.decode(errors="backslashreplace")
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def stays_inside(target: bytes, depth: int) -> bool:
    """Whether a link that lies `depth` folders deep can't lead out, even by way of other links.

    After a name, which may be a link itself, `..` could go anywhere. So it may only come first.
    """
    parts = target.split(b"/")
    ups = parts.count(b"..")
    return bool(parts[0]) and ups <= depth and parts[:ups] == [b".."] * ups
