"""Compares the fitting of pods into domains with trying every node for every pod."""

import random
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import pytest

from hyperfed.kinds.workload import read_workload
from hyperfed.manifests import check
from hyperfed.pods import HOSTNAME, amounts
from hyperfed_hub.cache.node_fit import FreeCapacity
from hyperfed_hub.cache.node_table import NodeTable
from hyperfed_hub.dryrun.plan import preview
from hyperfed_hub.placement.chosen_domains import chosen_domains
from hyperfed_hub.plugins import registry
from tests.hub.builders import GPU, group, hyperjob, node, task, vcjob
from tests.hub.racks import BLOCK, RACK, TOPOLOGY, partitioned, racked, racks, with_notes, within

LABELS = {1: RACK, 2: BLOCK}


class Case(NamedTuple):
    paths: list
    """For each node, its rack and its block."""
    free: list
    pods: list
    """For each pod, its task and its GPUs."""
    rules: list
    """Each is a tier, and the pods that must share one of its domains."""
    job: dict


def random_case(rng):
    # The same rack's name occurs in both blocks.
    paths = [(f"r{rng.randrange(2)}", f"b{rng.randrange(2)}") for _ in range(rng.randint(3, 7))]
    free = [rng.choice([8, 8, 8, 6, 4, 4, 2, 0]) for _ in paths]
    pods, rules, tasks, grouped, group_tier = [], [], [], [], rng.randint(1, 2)
    for number in range(rng.randint(1, 3)):
        gpus, tier, size = rng.choice([2, 4, 4, 8]), rng.randint(1, 2), rng.randint(1, 3)
        way = rng.choice(["free", "own", "group", "partitions", "slices", "both", "soft"])
        count = size * rng.randint(1, 2) if way == "partitions" else rng.randint(1, 4)
        if len(pods) + count > 7:
            continue
        own = list(range(len(pods), len(pods) + count))
        pods += [(f"t{number}", gpus)] * count
        item = task(f"t{number}", replicas=count, gpus=gpus)
        slices = {"slice_required_topology": LABELS[tier], "slice_size": size}
        if way in ("partitions", "slices", "both"):
            rules += [(tier, own[start : start + size]) for start in range(0, count, size)]
        if way == "own":
            item = with_notes(item, required_topology=LABELS[tier])
            rules.append((tier, own))
        elif way == "group":
            item = with_notes(item, required_topology=LABELS[group_tier], group_name="g")
            grouped += own
        elif way == "partitions":
            item |= partitioned(count // size, size, tier)
        elif way == "slices":
            item = with_notes(item, **slices)
        elif way == "both":
            item = with_notes(item, required_topology=BLOCK, **slices)
            rules.append((2, own))
        elif way == "soft":
            item = with_notes(item, preferred_topology=LABELS[tier])
        tasks.append(item)
    rules.append((group_tier, grouped))
    if tier := rng.choice([0, 0, 1, 2, 2]):
        rules.append((tier, list(range(len(pods)))))
    return Case(paths, free, pods, rules, vcjob(*tasks, **(within(tier) if tier else {})))


def exists(case, allowed=lambda pod, position: True, chosen=()):
    if (pod := len(chosen)) == len(case.pods):
        return True
    for position, path in enumerate(case.paths):
        used = sum(case.pods[other][1] for other, at in enumerate(chosen) if at == position)
        fits = used + case.pods[pod][1] <= case.free[position] and allowed(pod, position)
        apart = (
            case.paths[chosen[own[0]]][tier - 1 :] != path[tier - 1 :]
            for tier, own in case.rules
            if pod in own[1:]
        )
        if fits and not any(apart) and exists(case, allowed, (*chosen, position)):
            return True
    return False


def check_case(case):
    nodes = [
        replace(node(labels={RACK: rack, BLOCK: block, HOSTNAME: f"n{n}"}), name=f"n{n}")
        for n, (rack, block) in enumerate(case.paths)
    ]
    table = NodeTable(nodes, topology=TOPOLOGY)
    used = {f"n{n}": amounts({GPU: 8 - free}) for n, free in enumerate(case.free)}
    capacity = FreeCapacity(table, table.buckets(used)[1])
    pod_sets = read_workload(check(case.job)[0]).groups[""].template.pod_sets()
    taken = registry.NODE_FIT.fit(capacity, pod_sets)
    assert bool(taken) == exists(case), case
    if not taken:
        assert taken.explain()
        return False
    assert registry.NODE_FIT.copies(capacity, pod_sets)
    hosts = {s.name: capacity.hosts(own) for s, own in zip(pod_sets, taken.nodes, strict=True)}
    load = Counter()
    for name, own in hosts.items():
        assert sum(own.values()) == sum(pod[0] == name for pod in case.pods)
        load.update({host: count * dict(case.pods)[name] for host, count in own.items()})
    assert all(load[f"n{n}"] <= free for n, free in enumerate(case.free)), case
    domains = chosen_domains(table, pod_sets, taken.nodes)

    def held(pod):
        """The nodes that the member would let the pod use."""
        name = case.pods[pod][0]
        rules = domains.required_nodes.get(name, ())
        if partitions := domains.partitions.get(name):
            index = pod - [each[0] for each in case.pods].index(name)
            rules += partitions.domain_of(index // partitions.size)
        return {n for n, each in enumerate(nodes) if all(r.matches(each.labels) for r in rules)}

    # No scheduler can break a rule within those nodes, and the reserved ones are among them.
    for tier, own in case.rules:
        assert len({case.paths[n][tier - 1 :] for pod in own for n in held(pod)}) <= 1, case
    assert exists(case, lambda pod, n: n in held(pod) and f"n{n}" in hosts[case.pods[pod][0]]), case
    return True


@pytest.mark.parametrize(
    "seeds", [range(400), pytest.param(range(400, 1500), marks=pytest.mark.variant)]
)
def test_pods_fit_exactly_where_some_assignment_keeps_every_constraint(seeds):
    fitted = Counter(check_case(random_case(random.Random(seed))) for seed in seeds)
    assert min(fitted[True], fitted[False]) > len(seeds) / 4


@pytest.mark.parametrize("seed", range(20))
def test_a_split_starts_exactly_if_the_racks_hold_its_partitions(seed):
    """With many clusters the rankings' shortcuts are on, and `plan` has to agree with them."""
    rng = random.Random(seed)
    clusters = {
        f"c{n}": [rng.randint(1, 4) for _ in range(rng.randint(1, 3))]
        for n in range(rng.choice([2, 3, 14]))
    }
    size, masters, most = rng.randint(1, 3), rng.randint(0, 1), rng.choice([1, 2, 99])

    def room(home=None):
        by_cluster = {
            name: sum((n - ((name, rack) == home)) // size for rack, n in enumerate(sizes))
            for name, sizes in clusters.items()
        }
        own = [by_cluster.pop(home[0])] if home else []
        return sum([*own, *sorted(by_cluster.values(), reverse=True)][:most])

    homes = [(c, r) for c, sizes in clusters.items() for r, n in enumerate(sizes) if n > size]
    limit = max(map(room, homes), default=0) if masters else room()
    wanted = max(limit + rng.choice([-1, 0, 0, 1]), 1)
    tasks = [task("master", 1, gpus=8)] * masters
    tasks.append(task(replicas=size, gpus=8, **partitioned(1, size)))
    total = {"mode": "auto", "accelerators": 8 * (wanted * size + masters)}
    job = hyperjob(group(*tasks, spec=within(1), splitPolicy=total), name="job", maxDomains=most)
    world = racked(**{name: racks(*sizes) for name, sizes in clusters.items()})
    [planned] = preview(world.scheduler, [world.checked(job)], world.now)
    world.apply(job)
    children = world.placement().children.values()
    assert [c.domains for c, _ in planned.children] == [c.domains for c in children]
    assert sum(child.share for child in children) == (wanted * size if wanted <= limit else 0)
    assert len({child.cluster for child in children}) <= most
    for child in children:
        nodes = world.members[child.cluster].nodes
        assert len({nodes[host].labels[RACK] for hosts in child.hosts for host in hosts}) == 1
        assert child.share % size == 0


@pytest.mark.parametrize("seed", range(3))
def test_the_rankings_choose_the_clusters_that_a_look_at_all_would(seed):
    rng = random.Random(seed)
    world = racked(**{f"c{n}": racks(*rng.choices(range(1, 6), k=3)) for n in range(14)})
    for number in range(10):
        size, way = rng.randint(1, 3), rng.choice(["gang", "split", "partitions alone"])
        own = {"partitionPolicy": {"totalPartitions": 1, "partitionSize": size}}
        workers = task(replicas=size, gpus=8, **own)
        total = {"mode": "auto", "accelerators": 8 * size * rng.randint(2, 7)}
        fields = {"replicas": rng.randint(2, 7)} if way == "gang" else {"splitPolicy": total}
        spec = {} if way == "partitions alone" else within("rack")
        job = hyperjob(group(workers, spec=spec, **fields), name=f"j{number}")
        [planned] = preview(world.scheduler, [world.checked(job)], world.now)
        world.apply(job)
        placed = [(c.cluster, c.share) for c in world.placement(f"j{number}").children.values()]
        assert [(c.cluster, c.share) for c, _ in planned.children] == placed
