"""Commands that run the hub and the agent."""

import logging
import os
from collections.abc import Coroutine
from pathlib import Path
from typing import Annotated

import typer

from hyperfed_cli.options import seconds

app = typer.Typer()
Plaintext = Annotated[
    bool, typer.Option("--insecure-plaintext", help="Do without TLS. Tokens can then be overheard.")
]


def _serve(server: Coroutine[object, object, None]) -> None:
    """Run until SIGINT or SIGTERM, which are a normal end."""
    import asyncio
    import signal

    async def until_stopped() -> None:
        task = asyncio.ensure_future(server)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    asyncio.run(until_stopped())


def _state_folder(name: str) -> Path:
    import platformdirs

    return platformdirs.user_state_path("hyperfed") / name


def _addresses(given: list[str] | None) -> tuple[str, ...]:
    return tuple(address.strip() for item in given or () for address in item.split(",") if address)


@app.command()
def hub(
    data_dir: Annotated[
        Path | None, typer.Option(help="Keeps the hub's keys, its config.yaml and its own etcd.")
    ] = None,
    listen: Annotated[str, typer.Option(help="For clients and agents.")] = "127.0.0.1:7443",
    advertise: Annotated[str, typer.Option(help="The HOST:PORT that others dial.")] = "",
    etcd: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help="Use this etcd, such as https://etcd:2379."),
    ] = None,
    etcd_ca: Annotated[Path | None, typer.Option(help="The CA that signed etcd.")] = None,
    etcd_cert: Annotated[Path | None, typer.Option(help="The hub's certificate for etcd.")] = None,
    etcd_key: Annotated[Path | None, typer.Option(help="The key of that certificate.")] = None,
    hold_after: Annotated[
        str, typer.Option(help="How long smaller jobs may pass one that waits; 10m if not given.")
    ] = "",
    plaintext: Plaintext = False,
) -> None:
    """Run the hub: api, controller, gateway and aggregator."""
    from hyperfed_hub.scheduler import HOLD_AFTER
    from hyperfed_services.hub import run_hub
    from hyperfed_services.settings import HubSettings
    from hyperfed_services.store.etcd import EtcdSettings

    if bool(etcd_cert) != bool(etcd_key) or ((etcd_ca or etcd_cert) and not etcd):
        raise typer.BadParameter("--etcd-cert and --etcd-key go together, and with --etcd")
    settings = HubSettings(
        data_dir=data_dir or _state_folder("hub"),
        listen=listen,
        advertise=advertise,
        etcd=EtcdSettings(_addresses(etcd), etcd_ca, etcd_cert, etcd_key) if etcd else None,
        plaintext=plaintext,
        hold_after=seconds(hold_after, "--hold-after") if hold_after else HOLD_AFTER,
    )
    _serve(run_hub(settings))


@app.command()
def agent(
    hubs: Annotated[
        list[str], typer.Option("--hub", metavar="HOST:PORT", help="The hub's address.")
    ],
    state_dir: Annotated[
        Path | None, typer.Option(help="Keeps the agent's identity and journal.")
    ] = None,
    kubeconfig: Annotated[
        Path | None, typer.Option(help="If not given: the pod's credentials, or else kubectl's.")
    ] = None,
    context: Annotated[str | None, typer.Option(help="The kubeconfig's context.")] = None,
    join_token: Annotated[
        str | None, typer.Option(help="From `cluster join`.", envvar="HYPERFED_JOIN_TOKEN")
    ] = None,
    join_token_file: Annotated[Path | None, typer.Option(help="A file with that token.")] = None,
    plaintext: Plaintext = False,
) -> None:
    """Run the agent of one member cluster. It only dials out."""
    from hyperfed_agent.agent import AgentSettings, run

    if kubeconfig is None and "KUBERNETES_SERVICE_HOST" not in os.environ:
        first = os.environ.get("KUBECONFIG", "").split(os.pathsep)[0]
        kubeconfig = Path(first or "~/.kube/config").expanduser()
    settings = AgentSettings(
        hubs=_addresses(hubs),
        state_dir=state_dir or _state_folder("agent"),
        kubeconfig=kubeconfig,
        context=context,
        join_token=join_token_file.read_text(errors="replace") if join_token_file else join_token,
        plaintext=plaintext,
    )
    _serve(run(settings))
