"""Reads an API server's address and credentials, with the official Python client's loaders."""

import asyncio
import atexit
import os
import ssl
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from yarl import URL

from hyperfed.errors import ConfigError
from hyperfed.kube import plugins
from hyperfed.kube.proxies import proxy_for

_LOAD_SECONDS = 60  # An exec plugin may hang.


@dataclass(frozen=True, slots=True)
class Credentials:
    server: str
    server_name: str | None
    proxy: URL | None = field(repr=False)
    authorization: str = field(repr=False)
    tls: ssl.SSLContext | None
    tls_source: tuple[object, ...] = field(repr=False)
    answer: plugins.Answer | None = None


async def load(
    kubeconfig: Path | None,
    context: str | None,
    previous: Credentials | None = None,
    *,
    renew: bool = False,
) -> Credentials:
    """Read the files anew. An exec plugin that has answered runs again only to `renew`."""
    # Importing these takes most of a second.
    from kubernetes.aio import client, config

    source = f"the kubeconfig {kubeconfig}" if kubeconfig else "in-cluster credentials"
    if kubeconfig and not kubeconfig.exists():
        raise ConfigError(f"can't use {source}: there is no such file")
    if kubeconfig and kubeconfig.is_file() and not kubeconfig.stat().st_size:
        raise ConfigError(f"can't use {source}: it is empty")
    loaded, answer = client.Configuration(), None
    known = previous.answer if previous and not renew else None
    try:
        if kubeconfig:
            async with asyncio.timeout(_LOAD_SECONDS):
                answer = await _read(kubeconfig, context, loaded, known)
        else:
            config.load_incluster_config(loaded, try_refresh_token=False)
        return replace(_convert(loaded, previous), answer=answer)
    except Exception as error:  # The loaders raise whatever a malformed file trips over.
        # A YAML error quotes the file, and the quoted line may hold a token.
        cause = getattr(error, "problem", None) or str(error) or type(error).__name__
        hint = "" if kubeconfig else " (outside a cluster, give a kubeconfig)"
        raise ConfigError(f"can't use {source}: {cause}{hint}") from None
    finally:
        _remove_key_files(config.kube_config)


async def _read(
    kubeconfig: Path, context: str | None, loaded: Any, known: plugins.Answer | None
) -> plugins.Answer | None:
    """Hand the loader a plugin's cached answer, or it would run the plugin every time."""
    from kubernetes.aio.config.kube_config import KubeConfigLoader, KubeConfigMerger

    document, answer = KubeConfigMerger(str(kubeconfig)).config, None
    loader = KubeConfigLoader(document, context, config_base_path=None)
    name = loader.current_context["context"].get("user")
    entry = document["users"].get_with_name(name, safe=True) if name else None
    if entry and (entry.safe_get("user") or {}).get("exec"):
        user = entry["user"]
        same = known and known.plugin == user["exec"].value
        answer = known if known and same else await plugins.ask(user["exec"], kubeconfig.parent)
        del user.value["exec"]
        user.value.update(answer.user)
    await loader.load_and_set(loaded)
    return answer


def _remove_key_files(loader: Any) -> None:
    """Delete the loader's temporary copies of keys, which a SIGKILL would leave behind."""
    if remove := getattr(loader, "_cleanup_temp_files", None):
        remove()
        atexit.unregister(remove)


def _convert(loaded: Any, previous: Credentials | None) -> Credentials:
    authorization = loaded.api_key.get("BearerToken", "").strip()
    if not loaded.host.startswith(("http://", "https://")):
        raise ValueError(f"the server {loaded.host!r} doesn't start with https://")
    proxy = proxy_for(loaded.host, loaded.proxy, os.environ)
    if loaded.host.startswith("http://"):
        return Credentials(loaded.host, None, proxy, authorization, None, ())
    # Going on anonymously would turn every write into a 403, which reads as a final refusal.
    if not authorization and not loaded.cert_file:
        raise ValueError("it yields neither a token nor a client certificate")
    files = (loaded.ssl_ca_cert, loaded.cert_file, loaded.key_file)
    source = (loaded.verify_ssl, *(Path(file).read_bytes() if file else b"" for file in files))
    # Connections are pooled by context, so an unchanged one is kept.
    tls = previous.tls if previous and previous.tls_source == source else _tls_context(loaded)
    return Credentials(loaded.host, loaded.tls_server_name, proxy, authorization, tls, source)


def _tls_context(loaded: Any) -> ssl.SSLContext:
    tls = ssl.create_default_context(cafile=loaded.ssl_ca_cert)
    # Python 3.13 turns this on, and the CAs of many older clusters fail it.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if loaded.cert_file:
        tls.load_cert_chain(loaded.cert_file, loaded.key_file)
    if not loaded.verify_ssl:
        tls.check_hostname = False
        tls.verify_mode = ssl.CERT_NONE
    return tls
