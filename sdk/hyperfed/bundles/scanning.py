"""Lists what a folder's bundle is to hold. It reads no content, so a refusal comes quickly."""

import heapq
import os
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hyperfed.bundles.ignoring import IgnoreFile, is_ignored
from hyperfed.bundles.limits import MAX_CONTENT_BYTES, MAX_ENTRIES, MIB, size_text
from hyperfed.bundles.paths import shown, stays_inside
from hyperfed.bundles.private import reason_by_members, reason_by_name
from hyperfed.errors import InvalidError

_MOST_NAMED = 5
_ADVICE = "Name what the job doesn't need in .hyperfedignore, and put data on a volume"


class Entry(NamedTuple):
    path: bytes
    """Relative to the folder."""
    type: int
    """`stat.S_IFREG`, `S_IFDIR` or `S_IFLNK`."""
    size: int = 0
    target: bytes = b""
    inode: tuple[int, int] | None = None
    """A file's or a folder's device and number."""


class LeftOut(NamedTuple):
    """Something that stays behind for safety, and not because an ignore file names it."""

    path: str
    """Relative to the folder, and safe to print."""
    reason: str
    """What it is, such as "a private key"."""


class _Rules(NamedTuple):
    """The ignore files that apply in a folder, each sort with the innermost first."""

    own: tuple[IgnoreFile, ...] = ()
    git: tuple[IgnoreFile, ...] = ()

    def within(self, folder: bytes) -> "_Rules":
        # The patterns of a repository don't reach into another one inside it.
        git = () if os.path.lexists(folder + b".git") else self.git
        own = _read(folder, b".hyperfedignore") + self.own
        return _Rules(own, _read(folder, b".gitignore") + git)


def _read(folder: bytes, name: bytes) -> tuple[IgnoreFile, ...]:
    file = Path(os.fsdecode(folder + name))
    return (IgnoreFile(folder, file.read_bytes()),) if file.is_file() else ()


def _as_prefix(folder: Path) -> bytes:
    return bytes(folder).rstrip(b"/") + b"/"


def _inherited(root: Path) -> _Rules:
    """Return the rules of the folders above, up to the root of the repository if there is one."""
    above = [root, *root.parents]
    top = next((n for n, folder in enumerate(above) if os.path.lexists(folder / ".git")), 0)
    rules = _Rules()
    for folder in above[top:0:-1]:
        rules = rules.within(_as_prefix(folder))
    return rules


def _inode(facts: os.stat_result) -> tuple[int, int] | None:
    """None for an empty file, which holds no secret and may have been linked to save space."""
    is_empty = stat.S_ISREG(facts.st_mode) and not facts.st_size
    return None if is_empty else (facts.st_dev, facts.st_ino)


class Scan:
    """Raises InvalidError if the folder is over a limit. `root` has no link in it."""

    def __init__(self, root: Path) -> None:
        self.root = _as_prefix(root)
        self.entries: list[Entry] = []
        """Depth first, and by name within each folder."""
        self.left_out: list[LeftOut] = []
        self._ignored = False
        self._home = _as_prefix(Path(os.path.realpath(os.path.expanduser("~"))))  # noqa: PTH111
        self._private: dict[tuple[int, int], bytes] = {}
        """The path of each file or folder that has a private name, by the inode it leads to."""
        pending = [self._listing(self.root, _inherited(root))]
        while pending:
            if not (found := next(pending[-1], None)):
                pending.pop()
                continue
            entry, rules = found
            self.entries.append(entry)
            if len(self.entries) > MAX_ENTRIES:
                raise self._too_many()
            if entry.type == stat.S_IFDIR:
                pending.append(self._listing(self.root + entry.path + b"/", rules))
        self.entries = list(self._without_aliases(self.entries))
        if (size := sum(entry.size for entry in self.entries)) > MAX_CONTENT_BYTES:
            raise self._too_large(size)
        if self._ignored and not self.entries:
            raise InvalidError(
                f"all of {shown(self.root)} is ignored, perhaps by the .gitignore of a folder "
                "above it; a .hyperfedignore with the line !* overrides that"
            )

    def _listing(self, folder: bytes, outer: _Rules) -> Iterator[tuple[Entry, _Rules]]:
        items = []
        # Whatever is deleted during the scan is simply not there.
        with suppress(FileNotFoundError), os.scandir(folder) as listing:
            items = sorted(listing, key=lambda item: item.name)
        rules = outer.within(folder)
        for item in items:
            with suppress(FileNotFoundError):
                if entry := self._entry(item, rules):
                    yield entry, rules

    def _entry(self, item: os.DirEntry[bytes], rules: _Rules) -> Entry | None:
        path, is_folder = item.path.removeprefix(self.root), item.is_dir(follow_symlinks=False)
        if is_folder and (reason := reason_by_members(item.path + b"/")):
            pass
        elif reason := reason_by_name(item.name):
            with suppress(OSError):  # A link may lead nowhere.
                # Only links count, since some file systems give all their files one number.
                is_link = item.is_symlink() or (not is_folder and item.stat().st_nlink > 1)
                if is_link and (inode := _inode(item.stat())):
                    self._private[inode] = path
        elif item.name.startswith(b".") and item.path == self._home + item.name:
            # Programs keep their logins and histories there, under too many names to list.
            reason = "hidden in your home folder"
        elif is_ignored((*rules.own, *rules.git), item.path, is_folder):
            self._ignored = True
            return None
        elif is_folder:
            return Entry(path, stat.S_IFDIR, inode=_inode(item.stat(follow_symlinks=False)))
        elif item.is_file(follow_symlinks=False):
            facts = item.stat(follow_symlinks=False)
            return Entry(path, stat.S_IFREG, facts.st_size, inode=_inode(facts))
        elif not item.is_symlink():
            reason = "a socket, pipe or device"
        elif target := self._inner_target(item.path):
            return Entry(path, stat.S_IFLNK, target=target)
        else:
            reason = "a link that leaves the folder"
        self.left_out.append(LeftOut(shown(path), reason))
        return None

    def _without_aliases(self, entries: list[Entry]) -> Iterator[Entry]:
        """Leave out what a private name is a link to, as when `.env` leads to `conf/live`."""
        skipped: tuple[bytes, ...] = ()
        for entry in entries:
            if entry.path.startswith(skipped):
                continue
            if entry.inode and (name := self._private.get(entry.inode)):
                self.left_out.append(LeftOut(shown(entry.path), f"the same as {shown(name)}"))
                skipped = (entry.path + b"/",)
            else:
                yield entry

    def _inner_target(self, link: bytes) -> bytes:
        """Return the link's target as `stays_inside` wants it, or nothing if it leads outside."""
        real = os.path.realpath(link)
        if not (real + b"/").startswith(self.root):
            return b""
        target = os.readlink(link)  # noqa: PTH115 (Path would rewrite it.)
        if stays_inside(target, link.removeprefix(self.root).count(b"/")):
            return target
        return os.path.relpath(real, link.rpartition(b"/")[0] + b"/")

    def _too_many(self) -> InvalidError:
        counts = _by_folder((entry.path, 1) for entry in self.entries).most_common(_MOST_NAMED)
        return InvalidError(
            f"{shown(self.root)} has more than {MAX_ENTRIES:,} files and folders, which is a "
            "bundle's limit. Of those that were counted, the most are in:\n"
            + "".join(f"  {count:>10,}  {shown(path)}\n" for path, count in counts)
            + _ADVICE
        )

    def _too_large(self, size: int) -> InvalidError:
        files = heapq.nlargest(_MOST_NAMED, self.entries, key=lambda entry: entry.size)
        lines = [(entry.path, entry.size) for entry in files if entry.size]
        text = "Its largest files are:\n" + _sizes(lines)
        if size - sum(own for _, own in lines) > MAX_CONTENT_BYTES:
            folders = _by_folder((entry.path, entry.size) for entry in self.entries)
            text += "Its largest folders are:\n" + _sizes(folders.most_common(_MOST_NAMED))
        return InvalidError(
            f"{shown(self.root)} holds {size_text(size)}, and a bundle may hold "
            f"{MAX_CONTENT_BYTES // MIB} MiB. {text}{_ADVICE}"
        )


def _by_folder(amounts: Iterable[tuple[bytes, int]]) -> Counter[bytes]:
    totals = Counter[bytes]()
    for path, amount in amounts:
        top, slash, _ = path.partition(b"/")
        totals[top + slash if slash else b"./"] += amount
    return totals


def _sizes(lines: Iterable[tuple[bytes, int]]) -> str:
    return "".join(f"  {size_text(size):>10}  {shown(path)}\n" for path, size in lines)
