"""Defines what etcd holds of a bundle, and tells whether an object's bundle is there."""

from dataclasses import asdict, dataclass
from typing import NamedTuple

from hyperfed import marks
from hyperfed.bundles.limits import DIGEST_FORM, is_digest
from hyperfed.errors import InvalidError, Problem
from hyperfed.jsontypes import Json
from hyperfed.kinds.workload import Workload
from hyperfed.manifests.validation import names
from hyperfed.manifests.validation.annotations import path_of
from hyperfed_hub.model.records import Event
from hyperfed_services.store import format as fmt
from hyperfed_services.store.listers import Listers


class BundleId(NamedTuple):
    namespace: str
    digest: str

    @classmethod
    def checked(cls, namespace: str, digest: str) -> "BundleId":
        if fault := names.dns_label(namespace or "default"):
            raise InvalidError(f"the namespace {fault}")
        if not is_digest(digest):
            raise InvalidError(f"a bundle's name is {DIGEST_FORM}")
        return cls(namespace or "default", digest)

    @classmethod
    def named_by(cls, obj: Json) -> "BundleId | None":
        metadata = obj["metadata"]
        digest = metadata.get("annotations", {}).get(marks.WORKDIR)
        return cls(metadata.get("namespace", ""), digest) if digest else None

    @property
    def key(self) -> str:
        return fmt.key(fmt.BUNDLES, *self)

    def __str__(self) -> str:
        return f"the bundle {self.digest} of namespace {self.namespace}"


@dataclass(frozen=True, slots=True)
class Record:
    """This is the stored format: a new field needs a default."""

    file: str
    """Its name in the bundle store. It is random, so no two uploads ever share a file."""
    size: int
    secret: str
    """The file's own key, in hex. The record is encrypted, so rotating keys rewrites no file."""
    lost: float = 0
    """When the file was found to be missing, until it is back."""
    damaged: float = 0
    """When the file was found to be altered. Only a new upload mends that."""

    def encoded(self) -> bytes:
        return fmt.encode(asdict(self))


def record_of(listers: Listers, id_: BundleId) -> Record | None:
    data = listers.bundles.get("/".join(id_))
    return Record(**data) if data else None


def all_records(listers: Listers, namespace: str = "") -> dict[BundleId, Record]:
    prefix = f"{namespace}/" if namespace else ""
    own = ((path, data) for path, data in listers.bundles.items() if path.startswith(prefix))
    return {BundleId(*path.split("/")): Record(**data) for path, data in own}


def why_missing(id_: BundleId, record: Record | None) -> str:
    if not record:
        return f"namespace {id_.namespace} has no bundle {id_.digest}"
    if record.damaged:
        return f"{id_} is damaged in the hub's bundle store"
    if record.lost:
        return f"{id_} is missing from the hub's bundle store, perhaps after a restore without it"
    return ""


def bundle_problem(listers: Listers, obj: Json) -> Problem | None:
    """Returns a problem if the object names a bundle that no pod could get."""
    if (id_ := BundleId.named_by(obj)) and (fault := why_missing(id_, record_of(listers, id_))):
        return Problem(fault, path_of("workdir"), "upload the folder to that namespace first")
    return None


def missing_events(listers: Listers, workload: Workload) -> list[Event]:
    """Returns a warning while a stored job's bundle is gone. It is made anew for each read."""
    if not workload.options.workdir:
        return []
    record = record_of(listers, id_ := BundleId(workload.namespace, workload.options.workdir))
    if not (fault := why_missing(id_, record)):
        return []
    since = (record.damaged or record.lost) if record else workload.created
    message = f"{fault}; no new pod can start until it is put back or uploaded again"
    return [Event(since, "BundleMissing", message, warning=True)]
