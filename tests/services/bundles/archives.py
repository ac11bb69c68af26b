"""Builds archives, sound and faulty, and objects that name them."""

import gzip
import hashlib
import random
import tarfile

from hyperfed.bundles.packing import pack
from tests.sdk.bundles.folders import fill
from tests.sdk.manifests.builders import with_metadata

END = bytes(1024)


def entry(name, content=b"", form=tarfile.GNU_FORMAT, **fields):
    info = tarfile.TarInfo(name)
    for field, value in ({"size": len(content)} | fields).items():
        setattr(info, field, value)
    return info.tobuf(form) + content + bytes(-len(content) % 512)


def archive(*entries):
    return gzip.compress(b"".join(entries) + END, 1)


def digest_of(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def noisy_bundle(folder, size=700_000):
    """Its content is the folder's own, since a shared hub keeps its bundles."""
    return pack(fill(folder / "code", {"noise": random.Random(str(folder)).randbytes(size)}))


def using(obj, digest, **metadata):
    return with_metadata(obj, annotations={"hyperfed.io/workdir": digest}, **metadata)
