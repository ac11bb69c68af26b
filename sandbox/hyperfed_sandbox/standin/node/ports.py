"""Connects to a pod's port. Pods share this machine's ports, so it checks whose port that is."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress

import psutil

from hyperfed_sandbox.standin.node.containers import Container

_IPV4, _IPV6 = "127.0.0.1", "::1"
_REACHED_AT = {
    "0.0.0.0": _IPV4,
    _IPV4: _IPV4,
    f"::ffff:{_IPV4}": _IPV4,
    "::": _IPV6,
    _IPV6: _IPV6,
}


async def connect(
    containers: Iterable[Container], port: int
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Connect over loopback, but only if a process of these containers listens there."""
    supervisors = [process.pid for container in containers for process in container.processes()]
    for address in await asyncio.to_thread(_addresses, supervisors, port):
        with suppress(OSError):
            return await asyncio.open_connection(address, port)
    raise ConnectionRefusedError(f"connection refused: nothing in the pod listens on port {port}")


def _addresses(supervisors: list[int], port: int) -> list[str]:
    bound: set[str] = set()
    for process in _descendants(supervisors):
        with suppress(psutil.Error):
            sockets = process.net_connections("tcp")
            bound |= {s.laddr.ip for s in sockets if _listens(s.status, s.laddr, port)}
    addresses = sorted({_REACHED_AT[ip] for ip in bound if ip in _REACHED_AT})
    # Some machines lack ::1. A listener on :: usually takes IPv4 too, unless another has that.
    if "::" in bound and not any(
        _listens(s.status, s.laddr, port) for s in psutil.net_connections("tcp4")
    ):
        addresses.append(_IPV4)
    return addresses


def _listens(status: str, address: tuple[str, int] | tuple[()], port: int) -> bool:
    return status == psutil.CONN_LISTEN and address[1:] == (port,)


def _descendants(pids: list[int]) -> list[psutil.Process]:
    found = []
    for pid in pids:
        with suppress(psutil.Error):
            found += psutil.Process(pid).children(recursive=True)
    return found
