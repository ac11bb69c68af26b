"""Runs the stand-in for all of a sandbox's members: python -m hyperfed_sandbox.standin SETTINGS"""

import asyncio
import logging
import sys
from pathlib import Path

from hyperfed.errors import HyperfedError
from hyperfed.kube import KubeClient
from hyperfed_sandbox.standin.crds import (
    kubeflow_crds,
    ours_except,
    read_crds,
    trainer_crds,
    volcano_crds,
    with_domain_crd,
    with_gang_crd,
    with_kueue_crds,
    without_volcano,
)
from hyperfed_sandbox.standin.kueue.manager import Kueue
from hyperfed_sandbox.standin.member import Member
from hyperfed_sandbox.standin.node.pod_names import PodNames, Zone
from hyperfed_sandbox.standin.provision import install, populate, provision, provision_kueue
from hyperfed_sandbox.standin.servers import kubelet, kueue_webhook, webhook
from hyperfed_sandbox.standin.settings import ControlSettings, MemberSettings, Settings
from hyperfed_sandbox.standin.trainer.runtimes import initial_runtimes


async def set_up_control(control: ControlSettings) -> None:
    client = await KubeClient.open(control.kubeconfig)
    try:
        await install(client, ours_except(read_crds(control.crds)), [])
    finally:
        await client.close()
    control.provisioned.touch()


async def run(settings: Settings) -> None:
    fresh = not all(member.provisioned.exists() for member in settings.members)
    ours = volcano_crds() + (kubeflow_crds() + trainer_crds() if settings.volcano else [])
    crds = read_crds(settings.crds) if fresh and settings.crds else ours
    clients = {m.name: await KubeClient.open(m.kubeconfig) for m in settings.members}
    names = PodNames() if settings.run_commands else None
    members = {
        m.name: Member(
            clients[m.name],
            volcano=settings.volcano,
            names=names,
            operator_gangs=m.operator_gangs,
            real_scheduler=m.real_scheduler,
        )
        for m in settings.members
    }
    if names:
        names.zones = {m.name: Zone(m.pod_address, members[m.name].pod) for m in settings.members}
    kueues = {
        m.name: Kueue(clients[m.name], m.kueue.integrations, m.kueue.pods_ready_seconds)
        for m in settings.members
        if m.kueue
    }

    async def simulate(member: MemberSettings) -> None:
        client, kueue = clients[member.name], kueues.get(member.name)
        if not member.provisioned.exists():
            hooks = webhook.configurations(settings, member) if settings.volcano else {}
            wanted = with_gang_crd(crds, member.gang_scheduler)
            wanted = with_domain_crd(wanted) if member.real_scheduler else wanted
            wanted = with_kueue_crds(wanted, installed=bool(kueue))
            wanted = wanted if member.has_volcano else without_volcano(wanted)
            await provision(client, wanted, member.objects, hooks, has_volcano=member.has_volcano)
            own = initial_runtimes(wanted, member.gang_scheduler, has_volcano=member.has_volcano)
            await populate(client, own)
            if kueue and member.kueue:
                hooks = kueue_webhook.configurations(settings, member.name, kueue)
                await provision_kueue(client, member.kueue.objects, hooks, kueue.kinds)
            member.provisioned.touch()
        await asyncio.gather(members[member.name].run(), *([kueue.run()] if kueue else []))

    try:
        if settings.control and not settings.control.provisioned.exists():
            await set_up_control(settings.control)
        await kubelet.serve(settings, members)
        await webhook.serve(settings, members, kueues)
        await asyncio.gather(*map(simulate, settings.members))
    finally:
        for client in clients.values():
            await client.close()


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    try:
        asyncio.run(run(Settings.model_validate_json(Path(sys.argv[1]).read_bytes())))
    except HyperfedError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
