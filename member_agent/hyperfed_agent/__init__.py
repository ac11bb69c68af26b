"""The agent that runs in each member cluster."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hyperfed_agent.agent import AgentSettings, run

__all__ = ["AgentSettings", "run"]


def __getattr__(name: str) -> Any:
    # On demand, so that importing the core or the Kubernetes client doesn't load gRPC.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from hyperfed_agent import agent

    return getattr(agent, name)
