"""Sends HTTP and TCP probes to pods. It reads and reports only the status, never the body."""

import asyncio
import os
from collections.abc import Mapping

import aiohttp

from hyperfed_agent.core.model import Probe

TIMEOUT_SECONDS = 2.0


async def probe_pods(probe: Probe, addresses: Mapping[str, str]) -> dict[str, str]:
    """Return why each pod failed, by name. The text is empty for a pod that passed."""
    failures = await asyncio.gather(*(_failure(probe, ip) for ip in addresses.values()))
    return dict(zip(addresses, failures, strict=True))


async def _failure(probe: Probe, ip: str) -> str:
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            if probe.path:
                return await _get(probe, ip)
            _, writer = await asyncio.open_connection(ip, probe.port)
            writer.close()
            return ""
    except TimeoutError:
        return f"no answer in {TIMEOUT_SECONDS:g} s"
    except OSError as error:
        return os.strerror(error.errno).lower() if error.errno else "the connection failed"
    except aiohttp.ClientError:
        return "gave no HTTP answer"
    except ValueError:
        return "the probe's path and header make no valid request"


async def _get(probe: Probe, ip: str) -> str:
    host = f"[{ip}]" if ":" in ip else ip
    # The slash ends the host's name, whatever the path holds.
    url = f"http://{host}:{probe.port}/{probe.path.removeprefix('/')}"
    headers = {"User-Agent": "hyperfed-probe"}
    headers |= {probe.header_name: probe.header_value} if probe.header_name else {}
    async with (
        aiohttp.ClientSession(trust_env=False, auto_decompress=False) as session,
        session.get(url, headers=headers, allow_redirects=False) as response,
    ):
        status = response.status
    if 300 <= status < 400:
        return f"answered {status}, and a probe follows no redirect"
    return "" if 200 <= status < 300 else f"answered {status}"
