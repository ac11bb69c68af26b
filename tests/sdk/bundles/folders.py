"""Makes folders for tests to pack, and reads what a bundle holds."""

import io
import tarfile

from hyperfed.bundles.packing import pack


def fill(folder, files):
    """A name that ends in a slash is a folder."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith("/"):
            path.mkdir(exist_ok=True)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def archive_of(bundle):
    return bundle.read(0, bundle.size)


def packed(folder):
    """The content of each file in the folder's bundle, and the reason for each that is left out."""
    with pack(folder) as bundle, tarfile.open(fileobj=io.BytesIO(archive_of(bundle))) as tar:
        files = {each.name: tar.extractfile(each).read() for each in tar if each.isfile()}
        return files, dict(bundle.left_out)
