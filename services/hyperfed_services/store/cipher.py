"""Encrypts records on their way into etcd, and backups, with AES-256-GCM.

A value is `_MARK`, the key's id, a nonce and the ciphertext. Its etcd key is authenticated with
it, so it can't be moved to another name.
"""

import base64
import hashlib
import hmac
import math
import os
from datetime import UTC, datetime
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from hyperfed.errors import ConfigError
from hyperfed.registry import CLUSTER, SECRET
from hyperfed_services.runtime.clock import SYSTEM_CLOCK, Clock
from hyperfed_services.store import format as fmt

KEYS_FILE = "store.keys"
SECRETS = fmt.key(fmt.OBJECTS, SECRET.key, "")
_PLAIN = (
    *(fmt.key(section, "") for section in (fmt.GUARDS, fmt.BATCHES, fmt.SUMMARIES)),
    *(fmt.key(section, "") for section in (fmt.JOINS, fmt.CREDENTIALS, fmt.TOKENS, fmt.RETIRED)),
    fmt.key(fmt.OBJECTS, CLUSTER.key, ""),
)
"""These stay unencrypted: they hold no job data, and a restore or new keys must read them."""

# A whole zlib stream of {"v":2}. A hyperfed without encryption reads that and no further, and so
# refuses the store as one of a newer format.
_MARK = b'x\x01\x01\x07\x00\xf8\xff{"v":2}\x08\x95\x02\x1f'
_ID_END = len(_MARK) + 4
_NONCE_END = _ID_END + 12
_KEY_BYTES = 32


class UnreadableError(ConfigError):
    """No key of this hub opens a record."""


def is_encrypted(value: bytes) -> bool:
    return value.startswith(_MARK)


def is_private(key: str) -> bool:
    return key.startswith(fmt.PREFIX) and not key.startswith(_PLAIN)


def name_of(key: str) -> str:
    if key.startswith(SECRETS):
        return f"the Secret {key.removeprefix(SECRETS)}"
    return f"the record {key.removeprefix(fmt.PREFIX)}"


def new_key_line(start: float) -> str:
    """A line for the keys file."""
    stamp = datetime.fromtimestamp(start, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return f"{stamp} {base64.b64encode(os.urandom(_KEY_BYTES)).decode()}\n"


def read_keys(path: Path) -> list[tuple[float, bytes]]:
    """Each key with the time from which it encrypts."""
    try:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except FileNotFoundError:
        return []
    except OSError as error:
        raise ConfigError(f"can't read {path}: {error.strerror}") from None
    keys = []
    for number, line in enumerate(lines, 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        try:
            stamp, text = line.split()
            start, key = datetime.fromisoformat(stamp), base64.b64decode(text, validate=True)
        except ValueError:
            key = b""
        if len(key) != _KEY_BYTES or start.tzinfo is None:
            raise ConfigError(
                f"line {number} of {path} is not a time such as 2030-01-01T00:00:00Z "
                f"followed by {_KEY_BYTES} bytes in base64"
            )
        keys.append((start.timestamp(), key))
    if not keys:  # Or a failed copy would quietly bring the first key back into use.
        raise ConfigError(f"{path} holds no key; restore it, or delete it")
    return keys


class Cipher:
    """The first key derives from `root`; later ones are in the keys file, which may change.

    With `plain` it still decrypts, but stores records as they are.
    """

    def __init__(
        self, folder: Path, root: bytes, *, plain: bool = False, clock: Clock = SYSTEM_CLOCK
    ) -> None:
        self._path, self._plain, self._clock = folder / KEYS_FILE, plain, clock
        self._first = hmac.digest(root, b"secrets in the store", "sha256")
        # No key is forgotten while we run: a resumed watch reads old revisions.
        self._known: dict[bytes, AESGCM] = {}
        self._schedule: list[tuple[float, bytes]] = []
        self.met: set[bytes] = set()
        """The ids of the keys that private records were read with. Empty stands for none."""
        self.reload()

    @classmethod
    def of_folder(cls, folder: Path) -> "Cipher | None":
        """None if it holds no hub's keys. Unlike a hub, this makes none."""
        try:
            root = (folder / "agents.key").read_text("utf-8", errors="replace").strip().encode()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise ConfigError(f"can't read {error.filename}: {error.strerror}") from None
        return cls(folder, root)

    def reload(self) -> None:
        keys = [(-math.inf, self._first), *read_keys(self._path)]
        self._schedule = []
        for start, key in keys:
            id_ = hashlib.sha256(key).digest()[: _ID_END - len(_MARK)]
            self._known[id_] = AESGCM(key)
            self._schedule.append((start, id_))

    @property
    def key_id(self) -> bytes:
        """The id of the key that encrypts records now. Empty if they aren't encrypted."""
        return b"" if self._plain else self._due()

    def _due(self) -> bytes:
        """The id of the last key in the file whose time has come."""
        now = self._clock.now()
        return [id_ for start, id_ in self._schedule if start <= now][-1]

    def is_current(self, value: bytes) -> bool:
        return _id_of(value) == self.key_id

    def encrypt(self, key: str, value: bytes) -> bytes:
        # A backup of format 1 has its Secrets encrypted already.
        if self._plain or not is_private(key) or is_encrypted(value):
            return value
        return self.seal(key, value)

    def decrypt(self, key: str, value: bytes) -> bytes:
        if is_private(key):
            self.met.add(_id_of(value))
        return self.unseal(key, value) if is_encrypted(value) else value

    def seal(self, context: str, value: bytes) -> bytes:
        """Encrypts a value so that it decrypts only with the same context."""
        id_, nonce = self._due(), os.urandom(_NONCE_END - _ID_END)
        return _MARK + id_ + nonce + self._known[id_].encrypt(nonce, value, context.encode())

    def unseal(self, context: str, value: bytes, name: str = "") -> bytes:
        """`name` is for errors, unless the context is a key in etcd."""
        if (id_ := _id_of(value)) not in self._known:
            self.reload()
        if id_ not in self._known:
            raise UnreadableError(
                f"{name or name_of(context)} is encrypted with the key {id_.hex()}, which "
                f"{self._path.parent} lacks; it takes the agents.key and {KEYS_FILE} of "
                "the hub that wrote it"
            )
        nonce, text = value[_ID_END:_NONCE_END], value[_NONCE_END:]
        try:
            return self._known[id_].decrypt(nonce, text, context.encode())
        except (InvalidTag, ValueError):
            raise UnreadableError(f"{name or name_of(context)} was altered or damaged") from None


def _id_of(value: bytes) -> bytes:
    return value[len(_MARK) : _ID_END] if is_encrypted(value) else b""
