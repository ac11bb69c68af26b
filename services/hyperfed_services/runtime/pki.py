"""Runs a small certificate authority from a folder, for the hub and for its own etcd."""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from hyperfed.errors import ConfigError
from hyperfed.files import write_private
from hyperfed_services.runtime.clock import SYSTEM_CLOCK

_LIFETIME = timedelta(days=3650)
_CLOCK_SKEW = timedelta(days=1)
LOOPBACK = ("localhost", "127.0.0.1", "::1")


@dataclass(frozen=True, slots=True)
class TlsFiles:
    ca: Path
    cert: Path
    key: Path


class Authority:
    """Opens the CA in `folder`, and makes it first if there is none."""

    def __init__(self, folder: Path, name: str, stem: str = "ca") -> None:
        self.folder = folder
        self.cert_path = folder / f"{stem}.crt"
        key_path = folder / f"{stem}.key"
        if not self.cert_path.exists():
            key = ec.generate_private_key(ec.SECP256R1())
            subject = _name(name)
            usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
            builder = (
                _builder(subject, subject, key)
                .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
                .add_extension(usage, critical=True)
            )
            _save(builder.sign(key, hashes.SHA256()), self.cert_path, key, key_path)
        try:
            self.cert_pem = self.cert_path.read_text()
            self._cert = x509.load_pem_x509_certificate(self.cert_pem.encode())
            loaded = serialization.load_pem_private_key(key_path.read_bytes(), None)
        except (OSError, ValueError) as error:
            raise ConfigError(f"can't read the CA in {folder}: {error}") from error
        if not isinstance(loaded, ec.EllipticCurvePrivateKey):
            raise ConfigError(f"{key_path} is not an elliptic-curve key")
        self._key = loaded

    def has_issued(self, name: str, hosts: Sequence[str]) -> bool:
        """Whether the folder holds `name`.crt from this CA, with its key, for all of `hosts`."""
        try:
            cert = x509.load_pem_x509_certificate((self.folder / f"{name}.crt").read_bytes())
            cert.verify_directly_issued_by(self._cert)
            named = cert.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        except (OSError, ValueError, InvalidSignature, x509.ExtensionNotFound):
            return False
        return (self.folder / f"{name}.key").exists() and set(map(_host, hosts)) <= set(named)

    def issue(
        self,
        name: str,
        hosts: Sequence[str] = LOOPBACK,
        *,
        group: str = "",
        into: Path | None = None,
    ) -> TlsFiles:
        """Write `name`.crt and `name`.key, good for a server at `hosts` and for a client."""
        key = ec.generate_private_key(ec.SECP256R1())
        uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        builder = (
            _builder(_name(name, group), self._cert.subject, key)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
            .add_extension(x509.SubjectAlternativeName(map(_host, hosts)), critical=False)
            .add_extension(issuer, critical=False)
        )
        folder = into or self.folder
        files = TlsFiles(self.cert_path, folder / f"{name}.crt", folder / f"{name}.key")
        _save(builder.sign(self._key, hashes.SHA256()), files.cert, key, files.key)
        return files


def _name(common_name: str, group: str = "") -> x509.Name:
    groups = [x509.NameAttribute(NameOID.ORGANIZATION_NAME, group)] if group else []
    return x509.Name([*groups, x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if not (host and host.isascii()):
            raise ConfigError(f"{host!r} can't be a certificate's host name") from None
        return x509.DNSName(host)


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey
) -> x509.CertificateBuilder:
    # TLS checks certificates against the real time.
    now = datetime.fromtimestamp(SYSTEM_CLOCK.now(), UTC)
    return x509.CertificateBuilder(
        issuer,
        subject,
        key.public_key(),
        x509.random_serial_number(),
        now - _CLOCK_SKEW,
        now + _LIFETIME,
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _save(
    cert: x509.Certificate, cert_path: Path, key: ec.EllipticCurvePrivateKey, key_path: Path
) -> None:
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    # The key goes first, so that a certificate on disk always has one.
    write_private(key_path, secret.decode())
    write_private(cert_path, cert.public_bytes(pem).decode())
