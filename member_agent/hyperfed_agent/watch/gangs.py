"""Works out which gang schedulers a member has, from its CRDs and the agent's flags."""

from collections.abc import Container
from dataclasses import dataclass

from hyperfed.errors import ConfigError
from hyperfed.v1.member_pb2 import GangScheduler
from hyperfed_agent.core.model import Ref
from hyperfed_agent.core.resources import LEGACY_PLUGINS_POD_GROUP, PLUGINS_POD_GROUP, POD_GROUP

# The preferred one first, each with the scheduler name that its Helm chart gives it.
_SCHEDULERS = {
    "volcano": (POD_GROUP, "volcano"),
    "scheduler-plugins": (PLUGINS_POD_GROUP, "scheduler-plugins-scheduler"),
    "scheduler-plugins-legacy": (LEGACY_PLUGINS_POD_GROUP, "scheduler-plugins-scheduler"),
}


@dataclass(frozen=True, slots=True)
class GangChoice:
    """The agent's flags. A CRD shows neither that its scheduler runs nor what it is called."""

    scheduler: str | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        if self.scheduler not in (None, "none", *_SCHEDULERS):
            known = ", ".join(_SCHEDULERS)
            raise ConfigError(f"there is no gang scheduler {self.scheduler!r}; use {known} or none")
        if self.name and self.scheduler not in _SCHEDULERS:
            raise ConfigError("--gang-scheduler-name needs a --gang-scheduler to name")

    def among(self, served: Container[Ref]) -> list[GangScheduler]:
        return [
            GangScheduler(api_version=group.api_version, scheduler_name=self.name or name)
            for scheduler, (group, name) in _SCHEDULERS.items()
            if self.scheduler in (None, scheduler) and group in served
        ]
