"""Defines the settings that the stand-in's process reads from a file."""

from pathlib import Path

from pydantic import BaseModel

from hyperfed.jsontypes import Json
from hyperfed_services.runtime.pki import TlsFiles


class KueueSettings(BaseModel):
    objects: list[Json]
    integrations: list[str]
    pods_ready_seconds: float


class MemberSettings(BaseModel):
    name: str
    kubeconfig: Path
    provisioned: Path
    """Exists once the member is set up, so that a restart doesn't bring deleted nodes back."""
    objects: list[Json]
    gang_scheduler: str = "volcano"
    operator_gangs: bool = False
    pod_address: str = ""
    real_scheduler: bool = False
    """The real kube-scheduler runs, and binds the pods of `default-scheduler`."""
    has_volcano: bool = True
    kueue: KueueSettings | None = None


class ControlSettings(BaseModel):
    kubeconfig: Path
    provisioned: Path
    crds: list[Path]
    """CRD files. Each CRD replaces ours of the same name."""


class Settings(BaseModel):
    port: int
    tls: TlsFiles
    crds: list[Path] | None
    volcano: bool
    members: list[MemberSettings]
    control: ControlSettings | None = None
    kubelet_port: int = 0
    run_commands: bool = False
