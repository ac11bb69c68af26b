"""Finds the deletions that a watch would miss when it resumes in the middle of a batch."""

from collections.abc import Iterator

from hyperfed.resources import Resource, WatchEvent


class OpenBatch:
    """Remembers the objects that were added since the watch's resource version last advanced.

    A resumed watch repeats those that still exist, and is silent about the others: at the
    version that it resumes from, they weren't there yet.
    """

    def __init__(self, version: str) -> None:
        self._version = version
        self._added: dict[tuple[str, str], Resource] = {}
        self._unconfirmed: dict[tuple[str, str], Resource] = {}

    def interrupt(self) -> None:
        self._unconfirmed |= self._added
        self._added = {}

    def take(self, event: WatchEvent) -> Iterator[WatchEvent]:
        resource = event.resource
        key = resource.namespace, resource.name
        earlier = self._unconfirmed.pop(key, None)
        if earlier and earlier.metadata.uid != resource.metadata.uid:
            yield _deleted(earlier, event.resource_version)
        if event.type == "ADDED":
            self._added[key] = resource
        yield event
        # A batch's last event moves the version on, and the bookmark after it may be lost.
        if event.resource_version != self._version:
            yield from self.close(event.resource_version)

    def close(self, version: str) -> Iterator[WatchEvent]:
        self._version = version
        gone, self._unconfirmed, self._added = self._unconfirmed, {}, {}
        return (_deleted(resource, version) for resource in gone.values())


def _deleted(resource: Resource, version: str) -> WatchEvent:
    return WatchEvent(type="DELETED", resource=resource, resource_version=version)
