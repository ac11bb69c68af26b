"""Judges what readers are shown. It knows what users asked for, and nothing of how it is stored."""

from collections import defaultdict

from hyperfed_services.runtime.clock import SYSTEM_CLOCK
from hyperfed_services.store import format as fmt
from hyperfed_services.store.etcd import Entry
from hyperfed_services.store.watch_cache import WatchCache
from tests.simulation.timeline import Violation

WHOLE, KEPT, CLEARED, LOGGED = "whole", "kept", "cleared", "logged"
"""The promises: all or nothing; the answer is true; nothing is left over; each change is logged."""
GONE = "gone"
"""The version of a group that has been deleted."""


def version_of(obj):
    return obj["metadata"]["labels"]["version"]


def shown(listers):
    tables = listers.objects.values()
    return [s.object for table in tables for s in table.values()]


class Oracle:
    """Each apply gives all objects of one group a new version, and may add some."""

    def __init__(self, server, cipher, is_logged):
        self._server, self._cipher, self._is_logged = server, cipher, is_logged
        self.asked = {}
        """The names in each apply, by group and version."""
        self.deleted = set()
        """Names that a user has tried to delete on their own."""
        self.emptied = set()
        """Groups that a user has tried to delete whole."""
        self.seen = defaultdict(list)
        """Each group's versions, in the order in which they showed."""
        self.violation = None
        self._cache = WatchCache(None, SYSTEM_CLOCK)
        self.listers = self._cache.listers
        """It is shown every revision, at once."""
        self.listers.listen(self._on_delta)
        server.on_write = self._on_write

    def fail(self, promise, text):
        """It doesn't raise, since the code that is tested might catch that."""
        self.violation = self.violation or Violation(promise, text)

    def _on_write(self, changes):
        revision = self._server.revision
        entries = [
            Entry(key, value and self._cipher.decrypt(key, value), revision)
            for raw, value in changes.items()
            if (key := raw.decode()).startswith(fmt.PREFIX)
        ]
        self._cache._apply(entries, revision)

    def _on_delta(self, delta):
        if delta.objects:
            versions = self.check("etcd", shown(self.listers))
            for group in self.seen.keys() - versions.keys():
                if group in self.emptied:
                    versions[group] = GONE
                elif self.seen[group]:
                    self.fail(KEPT, f"{group} is gone")
            for group, version in versions.items():
                if version not in self.seen[group][-1:]:
                    if version in self.seen[group]:
                        self.fail(KEPT, f"version {version} of {group} has come back")
                    self.seen[group].append(version)
        for old, new in delta.objects:
            changed = (old and old.object) != (new and new.object)
            if changed and not self._is_logged(name := (new or old).name[1]):
                self.fail(LOGGED, f"{name} has changed without a line in the audit log")
        for uid in delta.records[fmt.STATUSES]:
            decided, stored = self.listers.statuses[uid], self.listers.workloads.get(uid)
            if not stored or decided["version"] != version_of(stored.object):
                self.fail(WHOLE, f"a decision on version {decided['version']} of a job came late")

    def check(self, reader, objects):
        """Returns the version of each group."""
        found = defaultdict(lambda: defaultdict(set))
        for obj in objects:
            name = obj["metadata"]["name"]
            found[name.partition("-")[0]][version_of(obj)].add(name)
        for group, versions in found.items():
            (version, names), *others = versions.items()
            if others or self.asked[group, version] - names - self.deleted:
                counts = {version: len(names) for version, names in versions.items()}
                self.fail(WHOLE, f"{reader} shows a part of {group}, by version {counts}")
        return {group: next(iter(versions)) for group, versions in found.items()}
