"""Tests the dashboard's GPUs and network domains in Chromium, against a real hub."""

import re

import orjson
import pytest
from playwright.sync_api import expect

from hyperfed.transport import bearer
from hyperfed.v1.dashboard_pb2 import ShowFleetRequest
from hyperfed.v1.dashboard_pb2_grpc import DashboardServiceStub
from tests.hub import builders as b
from tests.hub.racks import RACK, within
from tests.sdk.manifests.kinds import deployment, stateful_set
from tests.sdk.manifests.trainjobs import runtime, step, trainjob
from tests.services.access.callers import new_token
from tests.services.dashboard.browsing import (
    LAPTOP,
    MARKUP,
    PHONE,
    hub_with_dashboard,
    names,
    part,
    sign_in,
    visiting,
)
from tests.services.dashboard.fleets import CLUSTERS, FleetMember
from tests.support import until


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    hub = hub_with_dashboard(tmp_path_factory.mktemp("hardware"))
    try:
        hub.members = {cluster["name"]: FleetMember(hub, cluster).start() for cluster in CLUSTERS}
        yield hub
        for member in hub.members.values():
            member.close()
    finally:
        hub.close()
    assert "Traceback" not in hub.log, hub.log


@pytest.fixture
def east(scene, page):
    """The test may change its nodes, and the page's size."""
    yield (member := scene.members["east"])
    member.close()
    scene.members["east"] = FleetMember(scene, CLUSTERS[0], member.credential).start()
    page.set_viewport_size(LAPTOP)


@pytest.fixture
def submit(scene):
    """What it applies is deleted after the test, and has then freed its GPUs."""
    before, stored = scene.client.gpus(), []
    yield lambda *objects: stored.extend(scene.client.apply(objects)) or stored
    for item in stored:
        scene.client.delete(item)
    until(lambda: scene.client.gpus() == before)


def figures(row):
    return row.locator(
        "[data-label=Total], [data-label=Free], [data-label=Used], [data-label=Unhealthy]"
    )


def test_the_fleet_s_figures_are_those_of_get_gpus(page, scene):
    page.goto("/#/")
    expect(page.locator(".figure").first).to_have_text("GPUs free99.875 of 114")
    rows = part(page, "GPUs by type").locator("tbody tr")
    expect(rows.locator(".name")).to_have_text(["A100-80GB", "H100", "T4", "nvidia.com/gpu"])
    expect(figures(rows.nth(1))).to_have_text(["72", "58", "6", "8"])
    expect(rows.nth(1)).to_contain_text("6 nodes \u00d7 8 GPUs in west")
    counts = scene.client.gpus()
    assert (sum(c.free for c in counts), sum(c.total for c in counts)) == (99.875, 114)
    for count in counts:
        shown = f"{count.free} of {count.total} free{count.type or count.resource}{count.used} used"
        expect(page.get_by_role("article", name=count.cluster)).to_contain_text(shown)


def test_the_released_dashboard_gets_every_cluster_with_the_fields_that_it_reads(scene):
    stub = DashboardServiceStub(scene.channel)
    stream = stub.ShowFleet(ShowFleetRequest(), metadata=bearer(scene.config.token), timeout=30)
    clusters = orjson.loads(next(stream).view)["clusters"]
    stream.cancel()
    assert [cluster["name"] for cluster in clusters] == ["east", "north", "west"]
    [gpus] = clusters[1]["gpus"]
    assert (gpus["name"], gpus["total"], gpus["free"]) == ("nvidia.com/gpu", 16, 16)


def test_clusters_are_filtered_and_come_a_few_at_a_time(page):
    cards = page.locator(".cluster h3")
    page.goto("/#/?clusters=1")
    expect(cards).to_have_text(["east"])
    expect(page.locator(".figure").nth(1)).to_have_text("Clusters ready3 of 3")
    page.get_by_role("link", name="Show more (2 left)").click()
    expect(cards).to_have_count(3)
    page.get_by_label("GPU type").select_option("H100")
    expect(cards).to_have_text(["east", "west"])
    page.get_by_label("Search").fill("WES")
    expect(cards).to_have_text(["west"])
    expect(page.get_by_label("Search")).to_be_focused()
    page.get_by_label("Search").fill("north")
    expect(page.locator(".empty").first).to_contain_text("No cluster matches")


def test_a_cluster_s_racks_show_what_is_free_or_it_says_that_it_has_none(page):
    page.goto("/#/")
    page.get_by_role("article", name="west").get_by_role("link", name="west").click()
    domains = part(page, "Tier 1: rack").locator("td.lead")
    expect(domains).to_have_text(["b1/r2in b1", "b1/r10in b1", "b2/r1in b2", "In no rack"])
    mixed = part(page, "Tier 1: rack").locator("tbody tr").nth(2)
    expect(mixed).to_contain_text(re.compile("16 of 16 freeA100.*0 of 8 freeH100.*8 unhealthy"))
    expect(mixed.locator(".count")).to_have_text(["2 of 3", "191 of 286", "2,014 of 3,022"])
    expect(part(page, "Tier 2: block")).to_contain_text("Largest gang: 6 nodes")
    page.get_by_label("Most free GPUs first").check()
    expect(domains.first).to_contain_text("b1/r10")
    page.goto("/#/clusters/east")
    expect(page.locator(".usage")).to_contain_text(["10 of 16 freeH100", "1.875 of 2 freeT4"])
    page.goto("/#/clusters/north")
    expect(part(page, "Network domains")).to_contain_text("reports no network topology")
    page.goto("/#/clusters/nowhere")
    expect(page.locator(".empty")).to_contain_text("there is no cluster nowhere")


def test_a_job_shows_its_type_and_rack_and_the_rack_follows_while_one_types(page, submit):
    page.goto("/#/clusters/west")
    search, rack = page.get_by_label("Search"), part(page, "Tier 1: rack").locator("tbody tr")
    search.fill("r2")
    expect(rack).to_contain_text(["16 of 16 free"])
    job = b.annotated(b.job("racked", 2), gpu_types="H100")
    submit(job | {"spec": job["spec"] | within("rack")})
    expect(rack).to_contain_text(["0 of 16 free"])
    expect(search).to_be_focused()
    expect(search).to_have_value("r2")
    page.goto("/#/workloads/default/vcjob/racked")
    cells = part(page, "Hardware").locator("td")
    expect(cells).to_have_text(["racked", "west", "H100", "rack b1/r2"])


@pytest.mark.variant
def test_the_new_kinds_have_their_rows_and_pages(page, submit):
    objects = [trainjob("tune", nodes=2), deployment("serve", replicas=2), stateful_set("keep")]
    stored = submit(runtime(step(gpus=8)), *objects)[1:]
    for item, pods in zip(stored, ("2/2", "2/2", "1/1"), strict=True):
        page.goto("/#/workloads")
        page.get_by_label("Kind").select_option(item.type.key)
        expect(names(page)).to_have_text([item.name])
        page.get_by_role("link", name=item.name).click()
        expect(page.locator(".title .badge")).to_have_text("Running")
        expect(page.locator(".facts")).to_contain_text(f"Kind{item.kind}")
        expect(page.locator(".facts")).to_contain_text(f"Pods up{pods}")
        expect(part(page, "Tree").locator("tbody tr").first).to_contain_text(pods)


@pytest.mark.variant
def test_any_role_reads_clusters_but_counts_only_its_own_jobs(browser, scene, page, submit):
    submit(b.annotated(b.job("hidden", 1), gpu_types="H100"))
    page.goto("/#/clusters/west")
    expect(page.locator(".facts")).to_contain_text("1 running")
    with visiting(browser, scene.origin) as page:
        page.goto("/#/clusters/west")
        sign_in(page, new_token(scene, {"vision": "viewer"}).secret)
        row = part(page, "GPUs").locator("tbody tr").last
        expect(figures(row)).to_have_text(["56", "40", "8", "8"])
        expect(page.locator(".facts")).to_contain_text("0 running")


def test_labels_stay_text_on_a_phone_and_a_silent_cluster_has_nothing_free(page, east):
    for node in east.nodes.values():
        node.labels[RACK] = f"{MARKUP}\u202e{'x' * 63}"
    east.start()
    page.set_viewport_size(PHONE)
    page.goto("/#/clusters/east")
    expect(part(page, "Tier 1: rack").locator("td.lead")).to_contain_text([f"{MARKUP}\\u202e"])
    assert page.locator("main img, main b").count() == 0
    assert page.evaluate("() => document.documentElement.scrollWidth") <= PHONE["width"]
    page.get_by_label("Search").focus()
    east.close()
    expect(page.locator(".notices")).to_contain_text("its agent is not connected")
    expect(page.locator(".usage").first).to_contain_text("0 of 16 freeH1000 used, 16 unhealthy")
    expect(page.get_by_label("Search")).to_be_focused()
