"""Makes small random placement problems, and solves them by brute force without the hub's code."""

from collections import Counter
from functools import cache
from itertools import product
from typing import NamedTuple

from hyperfed.fleet import Fleet
from hyperfed.manifests import check
from hyperfed_hub.dryrun.plan import preview, state_of
from hyperfed_hub.scheduler.scheduler import Scheduler
from tests.hub import builders as b

SHAPES = [(gpus, cpus) for gpus in (1, 2, 4, 8) for cpus in (2, 4, 8)]
"""A pod's GPUs and CPUs. A node is such a pair too."""


class Part(NamedTuple):
    """A replicatedJob. Each task is a shape and its pods."""

    tasks: list
    replicas: int
    mode: str | None
    clusters: list


class Problem(NamedTuple):
    fleet: dict
    parts: list
    minimum: int
    domains: int
    distinct: bool


def random_problem(rng, *, mixed=False, most_auto=1):
    def nodes():
        return [
            (rng.choice((2, 4, 6, 8, 8)), rng.choice((8, 12, 16))) for _ in range(rng.randint(1, 3))
        ]

    fleet = {name: nodes() for name in "abcd"[: rng.randint(2, 4 - mixed)]}
    shape, parts = rng.choice(SHAPES[3:9]), []
    for _ in range(rng.randint(1, 3 - mixed)):
        modes = [None, "static"] + ["auto"] * (sum(p.mode == "auto" for p in parts) < most_auto)
        mode = None if mixed else rng.choice(modes)
        replicas = 1 if mode == "auto" else rng.randint(1, 2)
        tasks = [(shape, rng.randint(replicas, 6) if mode else rng.randint(1, 3))]
        if mixed:
            tasks = [(own, rng.randint(1, 2)) for own in rng.sample(SHAPES[:10], rng.randint(2, 3))]
        named = rng.sample(list(fleet), rng.randint(1, len(fleet))) if rng.random() < 0.4 else []
        parts.append(Part(tasks, replicas, mode, named))
    every = sum(part.replicas for part in parts)
    minimum = rng.randint(1, every) if rng.random() < 0.3 else every
    domains = rng.randint(1, 3) if rng.random() < 0.4 else len(fleet)
    return Problem(fleet, parts, minimum, domains, rng.random() < 0.2 and minimum <= domains)


@cache
def packs(nodes, pods):
    if not pods:
        return True
    (gpus, cpus), rest = pods[-1], pods[:-1]
    return any(
        packs(tuple(sorted((*nodes[:n], (free[0] - gpus, free[1] - cpus), *nodes[n + 1 :]))), rest)
        for n, free in enumerate(nodes)
        if free[0] >= gpus and free[1] >= cpus
    )


def allowed(problem, children):
    """`children` are pairs of a cluster and a list of pods."""
    clusters = Counter(cluster for cluster, _ in children)
    if len(clusters) > problem.domains or (problem.distinct and len(clusters) < len(children)):
        return False
    return all(
        packs(
            tuple(problem.fleet[name]),
            tuple(sorted(pod for cluster, pods in children if cluster == name for pod in pods)),
        )
        for name in clusters
    )


def choices(problem):
    """For each child, or whole automatic split: every way to place it, and then none."""
    for part in problem.parts:
        clusters = part.clusters or list(problem.fleet)
        shape, total = part.tasks[0]
        if part.mode == "auto":
            splits = (s for s in product(range(total + 1), repeat=len(clusters)) if sum(s) == total)
            ways = [
                [(c, [shape] * n) for c, n in zip(clusters, s, strict=True) if n] for s in splits
            ]
            yield [*ways, []]
            continue
        for index in range(part.replicas):
            pods = [own for own, count in part.tasks for _ in range(count)]
            share = pods[index :: part.replicas] if part.mode else pods
            yield [*([(cluster, share)] for cluster in clusters), []]


def solvable(problem):
    def extend(children, ahead, need):
        if need <= 0 or need > len(ahead):
            return need <= 0
        return any(
            allowed(problem, children + way) and extend(children + way, ahead[1:], need - bool(way))
            for way in ahead[0]
        )

    return extend([], list(choices(problem)), problem.minimum)


def _manifest(problem):
    groups = []
    for index, part in enumerate(problem.parts):
        tasks = [
            b.task(f"t{n}", pods, pod=b.asking({b.GPU: gpus, "cpu": cpus}))
            for n, ((gpus, cpus), pods) in enumerate(part.tasks)
        ]
        fields = {"splitPolicy": {"mode": part.mode}} if part.mode else {}
        fields |= {"clusterNames": part.clusters} if part.clusters else {}
        groups.append(b.group(*tasks, name=f"g{index}", replicas=part.replicas, **fields))
    obj = b.hyperjob(*groups, minAvailable=problem.minimum, maxDomains=problem.domains)
    return check(b.annotated(obj, spread="Distinct") if problem.distinct else obj)[0]


def planned(problem):
    """Whether the hub places it. Asserts that what it places is valid."""
    clusters = [
        {"name": name, "nodes": [{"resources": {b.GPU: gpus, "cpu": cpus}} for gpus, cpus in nodes]}
        for name, nodes in problem.fleet.items()
    ]
    state = state_of(Fleet.model_validate({"clusters": clusters}))
    [result] = preview(Scheduler(state), [_manifest(problem)], 0)
    children, whole, used = [], 0, Counter()
    for index, part in enumerate(problem.parts):
        own = [child for child, _ in result.children if child.group == f"g{index}"]
        sizes = [[task["replicas"] for task in child.template.spec["tasks"]] for child in own]
        total = part.tasks[0][1]
        whole += bool(own) if part.mode == "auto" else len(own)
        assert part.mode != "auto" or not own or sum(size for [size] in sizes) == total
        for child, counts in zip(own, sizes, strict=True):
            assert child.cluster in (part.clusters or problem.fleet)
            assert part.mode or counts == [pods for _, pods in part.tasks]
            assert part.mode != "static" or counts == [
                len(range(child.index, total, part.replicas))
            ]
            pods = []
            for (shape, _), count, hosts in zip(part.tasks, counts, child.hosts, strict=True):
                assert sum(hosts.values()) == count
                pods += [shape] * count
                used.update({(h, r): n * shape[r] for h, n in hosts.items() for r in (0, 1)})
            children.append((child.cluster, pods))
    assert all(n <= problem.fleet[host[0]][int(host[2:])][r] for (host, r), n in used.items())
    assert allowed(problem, children)
    assert whole >= problem.minimum if result.placed else not children
    return result.placed
