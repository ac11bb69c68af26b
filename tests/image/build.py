"""Builds deploy/Dockerfile with buildah, which needs no engine.

The Debian mirror, the package index and the trusted CAs are this machine's own.
"""

import json
import os
import shutil
import ssl
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support import ROOT

TAG = "localhost/hyperfed:test"
FOLDER = ROOT / ".venv" / "image"
"""Holds buildah's storage, so that a second build reuses the base and the dependencies."""

_SUITE = "trixie"  # It has the Python of the default base.
_OWN_BASE = f"localhost/hyperfed-base:{_SUITE}"
_CA_FILE = "/run/build-ca.crt"
_BUILDAH = ("buildah", "--root", str(FOLDER / "storage"), "--runroot", str(FOLDER / "run"))


def _output(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def buildah(*words):
    return _output(*_BUILDAH, *map(str, words))


@dataclass
class Image:
    root: Path
    config: dict
    """Its entrypoint, variables and user."""

    @classmethod
    def unpack(cls, stack):
        container = buildah("from", "--pull-never", TAG)
        stack.callback(buildah, "rm", container)
        about = json.loads(buildah("inspect", "--type=image", TAG))
        return cls(Path(buildah("mount", container)), about["OCIv1"]["config"])


def _debian_mirror():
    mirrors = _output("apt-get", "indextargets", "--format=$(REPO_URI)", "Label: Debian").split()
    return mirrors[:1]  # Without one, debootstrap uses its own default.


def _id_of(name):
    listed = buildah("images", "--format={{.Name}}:{{.Tag}} {{.ID}}")
    return dict(line.split() for line in listed.splitlines()).get(name)


def _own_base():
    if _id_of(_OWN_BASE):
        return _OWN_BASE
    tree = FOLDER / "base"
    options = ("--variant=minbase", "--include=python3,python3-venv,ca-certificates")
    subprocess.run(["debootstrap", *options, _SUITE, tree, *_debian_mirror()], check=True)
    for package in tree.glob("var/cache/apt/archives/*.deb"):
        package.unlink()
    container = buildah("from", "scratch")
    buildah("copy", container, tree, "/")
    buildah("config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
    buildah("commit", "--rm", "--quiet", container, _OWN_BASE)
    shutil.rmtree(tree)
    return _OWN_BASE


def _index_flags():
    listed = _output(sys.executable, "-m", "pip", "config", "list")
    pairs = (line.split("=", 1) for line in listed.splitlines())
    # The environment overrules the files.
    ranked = sorted(pairs, key=lambda pair: pair[0].startswith(":env:"))
    pip = {key.rpartition(".")[2]: value.strip("'") for key, value in ranked}
    arguments, flags = {}, []
    if index := pip.get("index-url"):
        arguments |= {"PIP_INDEX_URL": index, "UV_DEFAULT_INDEX": index}
    if authorities := pip.get("cert") or ssl.get_default_verify_paths().cafile:
        arguments |= {"PIP_CERT": _CA_FILE, "SSL_CERT_FILE": _CA_FILE}
        flags.append(f"--volume={authorities}:{_CA_FILE}:ro")
    return flags + [f"--build-arg={name}={value}" for name, value in arguments.items()]


def main(base=""):
    needed = ["buildah", "runc", "setpriv", *([] if base else ["debootstrap"])]
    if missing := [program for program in needed if not shutil.which(program)]:
        sys.exit(f"Nothing was tested: install {', '.join(missing)}.")
    if os.geteuid():
        sys.exit("Nothing was tested: it takes root to give containers their users and volumes.")
    FOLDER.mkdir(parents=True, exist_ok=True)
    flags = ("--layers", "--network=host", "--runtime=runc", *_index_flags())
    base_flag = f"--build-arg=BASE={base or _own_base()}"
    command = [*_BUILDAH, "build", *flags, base_flag, "-f", "deploy/Dockerfile", "-t", TAG, "."]
    earlier = _id_of(TAG)
    if status := subprocess.run(command, cwd=ROOT).returncode:
        sys.exit(status)
    if earlier not in (None, _id_of(TAG)):
        buildah("rmi", "--force", earlier)


if __name__ == "__main__":
    main(*sys.argv[1:])
