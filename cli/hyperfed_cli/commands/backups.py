"""Commands that save and restore the hub's store."""

from pathlib import Path
from typing import Annotated

import typer

from hyperfed_cli.commands import servers
from hyperfed_cli.options import ConfigOption, connect
from hyperfed_cli.output import complain, say

app = typer.Typer()
File = Annotated[Path, typer.Argument(help="The backup file.")]


@app.command()
def backup(file: File, config: ConfigOption = None) -> None:
    """Save all that a running hub has stored."""
    with connect(config) as hub:
        hub.backup(file)
    complain("The backup is encrypted. Save the hub's pki folder too: nothing else opens it.")
    complain("If jobs have a workdir, now copy the hub's bundles folder or its --bundle-store too.")
    say(f"saved {file}")


@app.command("restore")
def restore_backup(
    file: File,
    data_dir: servers.DataDir = None,
    pki_dir: Annotated[
        Path | None, typer.Option(help="The hub's keys. By default, pki in the data folder.")
    ] = None,
    etcd: servers.EtcdAddresses = None,
    etcd_ca: servers.EtcdCa = None,
    etcd_cert: servers.EtcdCert = None,
    etcd_key: servers.EtcdKey = None,
    etcd_quota: servers.EtcdQuota = 4096,
    force: Annotated[bool, typer.Option("--force", help="Replace what the store holds.")] = False,
    plaintext: servers.Plaintext = False,
) -> None:
    """Put a backup into the store, while every hub is stopped. Running jobs go on."""
    import asyncio
    from dataclasses import replace

    from hyperfed_services.server import restore

    tls = etcd_ca, etcd_cert, etcd_key
    settings = servers.store_settings(data_dir, etcd, tls, etcd_quota, plaintext)
    count = asyncio.run(restore.restore(file, replace(settings, pki_dir=pki_dir), force=force))
    say(f"restored {count} {'object' if count == 1 else 'objects'} from {file}")
    complain(
        "Tokens and clusters that the store didn't have wait for "
        "`hyperfed token confirm` and `hyperfed cluster confirm`."
    )
