"""Implements `hyperfed pki`: makes the keys that replicas share, and rotates them."""

import secrets
from collections.abc import Sequence
from pathlib import Path

import filelock

from hyperfed.errors import ConfigError
from hyperfed.files import write_private
from hyperfed_services.access.credentials import ADMIN_FILE, RETIRED_FILE, shared_keys
from hyperfed_services.access.tokens import digest_of
from hyperfed_services.runtime.clock import SYSTEM_CLOCK
from hyperfed_services.runtime.pki import LOOPBACK, Authority
from hyperfed_services.store.cipher import KEYS_FILE, new_key_line, read_keys


def complete(folder: Path, etcd_hosts: Sequence[str] = ()) -> None:
    """Make what is missing, and keep what is there."""
    shared_keys(folder)
    if not etcd_hosts:
        return
    # etcd has its own CA. Otherwise the hub's server certificate would also open etcd.
    authority = Authority(folder, "hyperfed-etcd", stem="etcd-ca")
    for name, hosts in (("etcd-server", (*etcd_hosts, *LOOPBACK)), ("etcd-client", LOOPBACK)):
        if not authority.has_issued(name, hosts):
            authority.issue(name, list(dict.fromkeys(hosts)))


def add_store_key(folder: Path, delay: float) -> None:
    """The delay gives every replica time to receive the key before one encrypts with it."""
    if not (folder / "agents.key").is_file():
        raise ConfigError("there are no hub's keys to add to; see `hyperfed pki init`")
    path = folder / KEYS_FILE
    with filelock.FileLock(folder / "lock", mode=0o600):
        read_keys(path)  # Refuses a faulty file.
        old = path.read_text(errors="replace").rstrip() + "\n" if path.exists() else ""
        write_private(path, old + new_key_line(SYSTEM_CLOCK.now() + delay))


def replace_admin_token(folder: Path) -> str:
    """Writes a new admin token and returns it."""
    if not (folder / "agents.key").is_file():
        raise ConfigError("there are no hub's keys to change; see `hyperfed pki init`")
    token, path, retired = secrets.token_urlsafe(32), folder / ADMIN_FILE, folder / RETIRED_FILE
    with filelock.FileLock(folder / "lock", mode=0o600):
        old = path.read_text("utf-8", "replace").strip() if path.exists() else ""
        earlier = retired.read_text("latin-1").split() if retired.exists() else []
        write_private(path, token)
        if old:
            write_private(retired, "".join(f"{line}\n" for line in (*earlier, digest_of(old))))
    return token
