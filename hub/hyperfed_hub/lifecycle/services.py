"""Tells a job that its cluster can't take a Service which was applied after the job was placed."""

from hyperfed_hub.lifecycle.context import WorkloadContext
from hyperfed_hub.plugins.filters.optional_dependencies import why_no_services


class LateServices(WorkloadContext):
    def warn(self) -> None:
        """An agent that is too old would say nothing. The job runs on without the Service."""
        for child in filter(self.heard_from, self.placed() if self.catalog.services else ()):
            if why := why_no_services(self.members[child.cluster]):
                for ref in self.catalog.services.selecting(child.template, child.name)[:1]:
                    text = f"{child.cluster} can't take the {ref.kind} {ref.name}: {why}"
                    self.warn_once("ServiceRefused", text)
