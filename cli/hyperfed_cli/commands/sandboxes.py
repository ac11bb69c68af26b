"""Commands that run a simulated federation on this machine."""

import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hyperfed.errors import ConfigError
from hyperfed_cli.output import complain, say

if TYPE_CHECKING:
    from hyperfed import Client
    from hyperfed_sandbox import Sandbox

app = typer.Typer()
sandbox = typer.Typer(help="Run a whole federation on this machine.", no_args_is_help=True)
app.add_typer(sandbox, name="sandbox")
Folder = Annotated[Path | None, typer.Option("--dir", help="The sandbox's folder.")]
Part = Annotated[str, typer.Argument(help="hub, etcd, control, agent/CLUSTER or member/CLUSTER.")]


def _open(folder: Path | None) -> "Sandbox":
    from hyperfed_sandbox import Sandbox, default_folder

    return Sandbox(folder or default_folder())


def _is_found(config: Path) -> bool:
    """Whether later commands use this config by themselves, and not a real hub's."""
    from hyperfed.config import config_path

    try:
        return config_path().resolve() == config.resolve()
    except ConfigError:
        return False


def _show_clusters(hub: "Client") -> None:
    from hyperfed_cli.printers.tables import object_listing
    from hyperfed_cli.printers.views import View

    listing = object_listing((), namespaces=False)
    View().show(listing, hub.list("cluster"), nothing="No cluster found.")


@app.command()
def demo() -> None:
    """Run a 256-GPU job over two simulated 128-GPU clusters."""
    from hyperfed import Client
    from hyperfed_cli.printers.descriptions import description
    from hyperfed_cli.printers.progress import WaitProgress
    from hyperfed_sandbox import default_fleet

    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="hyperfed-") as folder, _open(Path(folder)) as box:
        box.up(default_fleet(), progress=complain)
        with Client(box.config) as hub:
            say("\nTwo real Kubernetes API servers, with simulated nodes:\n")
            _show_clusters(hub)
            say("\nNeither can hold 256 GPUs. Applying a HyperJob that needs them:\n")
            [job] = hub.apply(Path(__file__).parent.with_name("demo.yaml"))
            with WaitProgress(f"hyperjob/{job.name}") as progress:
                job = hub.wait(job, timeout=300, progress=progress.show)
    say(f"\n{description(job)}\n")
    say(f"Done in {time.monotonic() - started:.0f} s. To try your own: hyperfed sandbox up")


@sandbox.command()
def up(
    fleet: Annotated[
        Path | None, typer.Option(help="A fleet file; two 128-GPU clusters if not given.")
    ] = None,
    folder: Folder = None,
    crds: Annotated[Path | None, typer.Option(help="Install this folder's CRDs, not ours.")] = None,
    volcano: Annotated[bool, typer.Option(help="Run the stand-in for Volcano.")] = True,
    control_cluster: Annotated[
        bool, typer.Option("--control-cluster", help="Add a cluster that takes jobs by kubectl.")
    ] = False,
    control_crds: Annotated[
        Path | None, typer.Option(help="Give that cluster this folder's CRDs where it has any.")
    ] = None,
    run_commands: Annotated[
        bool,
        typer.Option("--run-commands", help="Run pods' commands here, as you, with no isolation."),
    ] = False,
) -> None:
    """Start a sandbox, and return once every cluster is Ready."""
    from hyperfed import Client
    from hyperfed.fleet import load_fleet
    from hyperfed_sandbox import default_fleet

    box, clusters = _open(folder), load_fleet(fleet) if fleet else default_fleet()
    box.up(
        clusters,
        crds=crds,
        volcano=volcano,
        detach=True,
        progress=complain,
        control_cluster=control_cluster,
        control_crds=control_crds,
        run_commands=run_commands,
    )
    with Client(box.config) as hub:
        _show_clusters(hub)
    if run_commands:
        complain("\nEach pod's command runs on this machine, as you, with no container around it.")
        complain("Whoever can submit a job here can run anything. Run only jobs that you trust.")
    complain("")
    if not _is_found(box.config):
        complain(f"For hyperfed:  export HYPERFED_CONFIG={box.config}")
        if not folder:
            complain("warning: until you do that, commands use another config, not the sandbox's")
    complain(f"For kubectl:   --kubeconfig {box.kubeconfig(clusters.clusters[0].name)}")
    if control_cluster or control_crds:
        complain(f"To submit:     kubectl --kubeconfig {box.kubeconfig('control')} apply -f FILE")
    complain(f"To stop it:    hyperfed sandbox down{f' --dir {folder}' if folder else ''}")


@sandbox.command()
def kill(part: Part, folder: Folder = None) -> None:
    """End one part with SIGKILL."""
    _open(folder).kill(part)
    say(f"{part} killed")


@sandbox.command()
def start(part: Part, folder: Folder = None) -> None:
    """Start a part again, on its old port and data."""
    _open(folder).start(part)
    say(f"{part} started")


@sandbox.command()
def down(folder: Folder = None) -> None:
    """End every process of a sandbox."""
    box = _open(folder)
    running = any(map(box.pid, box.parts()))
    box.down()
    say("sandbox stopped" if running else f"no sandbox is running in {box.folder}")
