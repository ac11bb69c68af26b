"""Defines the faults. Each is a context manager that starts it on entry and repairs it on exit."""

from contextlib import contextmanager

import psutil


@contextmanager
def _killed(part):
    part.kill()
    yield
    part.launch()


@contextmanager
def _frozen(part):
    part.freeze()
    yield
    part.thaw()


@contextmanager
def _server_killed(fleet, cluster):
    fleet.box.kill(f"member/{cluster}")
    yield
    fleet.box.start(f"member/{cluster}")


@contextmanager
def _server_frozen(fleet, cluster):
    process = psutil.Process(fleet.box.pid(f"member/{cluster}"))
    process.suspend()
    yield
    process.resume()


@contextmanager
def _links(links, fault):
    for link in links:
        getattr(link, fault)()
    yield
    for link in links:
        link.mend()


def lanes(fleet, chance):
    """Faults by name. The lanes run side by side, and no two share a process or a link."""

    def one(of):
        return chance.choice(list(of))

    hubs, stores, agents = fleet.hubs.all, fleet.etcd.members, fleet.agents.values()
    return [
        {
            "hub killed": lambda: _killed(one(hubs)),
            "hub frozen": lambda: _frozen(one(hubs)),
            "etcd member killed": lambda: _killed(one(stores)),
            "etcd member frozen": lambda: _frozen(one(stores)),
        },
        {
            "agent killed": lambda: _killed(one(agents)),
            "agent frozen": lambda: _frozen(one(agents)),
            "API server killed": lambda: _server_killed(fleet, one(fleet.members)),
            "API server frozen": lambda: _server_frozen(fleet, one(fleet.members)),
            "link cut": lambda: _links(one(fleet.links.values()), "cut"),
            "link black-holed": lambda: _links(one(fleet.links.values()), "swallow"),
        },
    ]
