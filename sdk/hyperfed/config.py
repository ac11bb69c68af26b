"""Where a client finds its hub."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

import platformdirs
import yaml

from hyperfed.errors import ConfigError
from hyperfed.files import write_private

_FIELDS = {"hubs": list, "token": str, "ca": str, "insecurePlaintext": bool, "gateways": list}
_ADDRESS = re.compile(r"[\w.:%\[\]-]+")


@dataclass(frozen=True, slots=True)
class ClientConfig:
    hubs: tuple[str, ...]
    token: str = field(repr=False)
    ca_pem: str = field(default="", repr=False)
    plaintext: bool = False
    gateways: tuple[str, ...] = ()
    """What agents dial, if it isn't `hubs`."""

    def save(self, path: Path) -> None:
        values = list(self.hubs), self.token, self.ca_pem, self.plaintext, list(self.gateways)
        data = {name: value for name, value in zip(_FIELDS, values, strict=True) if value}
        write_private(path, yaml.safe_dump(data, sort_keys=False))

    @classmethod
    def load(cls, path: Path) -> "ClientConfig":
        try:
            data = yaml.safe_load(path.read_bytes())
        except OSError as error:
            raise ConfigError(f"can't read {path}: {error.strerror}") from None
        except (yaml.YAMLError, ValueError):
            # The parser's own message would quote the file, token and all.
            raise ConfigError(f"{path} is not valid YAML") from None
        if not isinstance(data, dict) or not data.get("hubs"):
            raise ConfigError(f"{path} names no hubs; use the config.yaml that the hub wrote")
        for name, value in data.items():
            if name not in _FIELDS:
                raise ConfigError(f"{path}: unknown setting {name}; use {', '.join(_FIELDS)}")
            if not isinstance(value, _FIELDS[name]):
                raise ConfigError(f"{path}: {name} must be a {_FIELDS[name].__name__}")
        if not all(isinstance(hub, str) and _ADDRESS.fullmatch(hub) for hub in data["hubs"]):
            raise ConfigError(f"{path}: write each of the hubs as HOST:PORT")
        token = data.get("token", "").strip()
        if not (token.isascii() and token.isprintable()):
            raise ConfigError(f"{path}: the token has characters that no token has")
        hubs, plaintext = tuple(data["hubs"]), data.get("insecurePlaintext", False)
        gateways = tuple(map(str, data.get("gateways", ())))
        return cls(hubs, token, data.get("ca", ""), plaintext, gateways)


def find_config(given: str | os.PathLike[str] | None = None) -> ClientConfig:
    """The given file, HYPERFED_CONFIG, the user's config folder, or a local federation's."""
    if path := given or os.environ.get("HYPERFED_CONFIG"):
        return ClientConfig.load(Path(path))
    own = platformdirs.user_config_path("hyperfed") / "config.yaml"
    for candidate in (own, platformdirs.user_state_path("hyperfed") / "sandbox" / "config.yaml"):
        if candidate.exists():
            return ClientConfig.load(candidate)
    raise ConfigError(
        f"no hub is configured: pass --config, set HYPERFED_CONFIG, copy a hub's config.yaml to "
        f"{own}, or run `hyperfed sandbox up`"
    )
