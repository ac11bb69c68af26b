"""The agent runs in each member cluster. It carries out the hub's orders and reports back.

An order is an assignment for one attempt, which is one run of a job in this cluster. `core` makes
the decisions, `driver` does their I/O, `watch` follows the cluster, and `connection` talks to the
hub.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hyperfed_agent.agent import AgentSettings, run

__all__ = ["AgentSettings", "run"]


def __getattr__(name: str) -> Any:
    # On demand, so that importing the core doesn't load gRPC.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from hyperfed_agent import agent

    return getattr(agent, name)
