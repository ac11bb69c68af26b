"""Tests the dashboard in Chromium, against real hubs."""

import queue
import re
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from hyperfed_services.runtime.processes import spawn
from tests.services.access.callers import new_token
from tests.services.dashboard.browsing import (
    MARKUP,
    PHONE,
    Member,
    hub_with_dashboard,
    names,
    part,
    populate,
    sign_in,
    training,
    visiting,
)
from tests.services.hubs import COMMAND
from tests.services.objects import job
from tests.support import until


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    hub = hub_with_dashboard(tmp_path_factory.mktemp("dashboard"))
    try:
        hub.members = populate(hub)
        yield hub
        for member in hub.members.values():
            member.close()
    finally:
        hub.close()
    assert "Traceback" not in hub.log, hub.log


@pytest.fixture
def stranger(browser, scene):
    with visiting(browser, scene.origin) as page:
        page.goto("/")
        yield page


@pytest.fixture
def submit(scene):
    """What it applies is deleted after the test."""
    stored = []
    yield lambda objects: stored.extend(scene.client.apply(objects)) or stored[-1]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(scene.client.delete, stored))


@pytest.fixture
def south(scene):
    member = Member(scene, "south").start()
    yield member
    until(lambda: not scene.client.get("cluster", "south").status.jobs)
    member.close()
    scene.client.delete("cluster", "south")


def test_the_fleet_shows_gpus_queues_and_what_waits(page):
    page.goto("/#/")
    expect(page.get_by_role("article", name="east")).to_contain_text(re.compile(r"\d+ of 128 free"))
    expect(page.locator(".figure").first).to_have_text("GPUs free80 of 288")
    research = part(page, "Queues").get_by_role("row").filter(has_text="research")
    expect(research).to_contain_text("176 of 256")
    expect(part(page, "Waiting longest")).to_contain_text("#1 in queue research")
    research.locator("[data-label=Running] a").click()
    expect(names(page)).to_have_text(["finetune", "pretrain"])


def test_the_list_is_searched_filtered_and_paged(page, submit):
    page.goto("/#/workloads")
    page.get_by_label("Search").fill("TEAM=found llm/")
    expect(names(page)).to_have_text(["pretrain"])
    expect(page.get_by_label("Search")).to_be_focused()
    page.get_by_label("Search").fill(MARKUP)
    page.get_by_role("link", name="Clear the search and filters").click()
    expect(page.get_by_label("Search")).to_have_value("")
    page.get_by_label("Namespace").select_option("vision")
    expect(names(page)).to_have_text(["detector", "ablation"])
    page.get_by_role("link", name="Failed").click()
    page.reload()
    expect(names(page)).to_have_text(["ablation"])

    submit([training(f"sweep-{n:02}", "vision", pods=99) for n in range(52)])
    page.goto("/#/workloads?search=sweep")
    expect(page.get_by_label("Pages")).to_contain_text("1\u201350 of 52")
    expect(names(page)).to_have_count(50)
    page.get_by_role("link", name="Next").click()
    expect(names(page)).to_have_text(["sweep-01", "sweep-00"])
    page.goto("/#/workloads?search=sweep-5&page=99")
    expect(names(page)).to_have_text(["sweep-51", "sweep-50"])


def test_a_workload_shows_its_tree_attempts_events_and_manifest(page):
    page.goto("/#/workloads?search=pretrain")
    page.get_by_role("link", name="pretrain").click()
    expect(part(page, "Tree").locator("tbody tr").first).to_contain_text("20/20160")
    expect(page.locator(".bar")).to_have_text([re.compile(r"#1 (east|west) · Running")] * 2)
    expect(part(page, "Events")).to_contain_text("10 pods on west")
    page.get_by_role("link", name="Manifest").click()
    expect(page.locator(".manifest")).to_contain_text("kind: HyperJob")


def test_a_waiting_workload_says_why_for_each_cluster(page):
    page.goto("/#/workloads/llm/hyperjob/scale-up")
    reasons = part(page, "Why it waits").get_by_role("listitem")
    expect(reasons).to_contain_text(["eastnot now", "northnever", "westnot now"])
    expect(part(page, "Timeline")).to_contain_text("No attempts to show")


def test_a_flow_is_a_graph_that_leads_to_its_steps(page):
    page.goto("/#/workloads/default/jobflow/nightly")
    steps = page.locator(".step")
    states = ["prepareCompleted", "trainRunning", "baselineRunning", "evaluateWaiting"]
    expect(steps).to_contain_text([*states, "publishWaiting"])
    expect(page.locator(".graph path")).to_have_count(6)
    prepare, train, baseline, evaluate, publish = (s.bounding_box() for s in steps.all())
    assert prepare["x"] < train["x"] == baseline["x"] < evaluate["x"] < publish["x"]
    assert train["y"] + train["height"] < baseline["y"]
    expect(part(page, "Events")).to_contain_text("train: ")
    steps.nth(1).click()
    expect(page.locator("h1")).to_have_text("nightly-train")
    page.get_by_role("link", name="nightly", exact=True).click()
    expect(page.locator("h1")).to_have_text("nightly")


def test_pages_follow_a_workload_from_before_it_exists_until_it_is_deleted(page, scene, south):
    page.goto("/#/workloads/llm/hyperjob/brief")
    expect(page.locator(".empty")).to_contain_text("Not found")
    [item] = scene.client.apply(training("brief", "llm", clusters=["south"]))
    expect(page.locator(".bar")).to_have_text(["#1 south · Running"])
    scene.client.suspend(item)
    expect(page.locator(".title .badge")).to_have_text("Suspended")
    scene.client.resume(item)
    expect(page.locator(".bar")).to_have_text(["#1 south · Suspended", "#2 south · Running"])

    page.goto("/#/workloads?search=brief")
    expect(page.locator("tbody .badge")).to_have_text("Running")
    south.finish()
    expect(page.locator("tbody .badge")).to_have_text("Completed")
    scene.client.delete(item)
    expect(page.locator(".empty")).to_contain_text("No workload matches")


def test_markup_stays_text_in_names_notes_and_logs(page, south, submit):
    submit(training("odd", "llm", clusters=["south"], annotations={"note": MARKUP}))
    page.goto("/#/workloads/llm/hyperjob/odd?tab=manifest")
    expect(page.locator(".manifest")).to_contain_text(MARKUP)
    expect(page.locator(".title .badge")).to_have_text("Running")

    pods = [{"name": MARKUP, "task": "worker", "phase": "Running", "reason": "a\u202eb"}]
    south.answer_next([{"pods": {"id": {"child": "odd-trainer-0"}, "pods": pods}}])
    page.goto("/#/workloads/llm/hyperjob/odd")
    page.get_by_label("Show pods").check()
    expect(part(page, "Tree").locator("tbody tr").last).to_contain_text(MARKUP)
    expect(part(page, "Tree").locator("tbody tr").last).to_contain_text("a\\u202eb")
    assert page.locator("main img, main b").count() == 0

    page.goto(f"/#/workloads/llm/hyperjob/{MARKUP.replace('/', '%2F')}")
    expect(page.locator(".empty")).to_contain_text(MARKUP)
    assert page.locator("main img, main b").count() == 0


def test_logs_are_followed_as_text_and_a_flood_is_bounded(page, south, submit):
    def say(*lines):
        text = "".join(f"2030-01-01T00:00:00Z {line}\n" for line in lines).encode()
        answers.put({"logs": {"lines": {"pod": "talk-0", "task": "worker", "text": text}}})

    submit(training("talk", "llm", clusters=["south"]))
    south.answer_next(iter((answers := queue.Queue()).get, None))
    page.goto("/#/workloads/llm/hyperjob/talk?tab=logs")
    say(MARKUP, "\x1b[31mred\x1b[0m", "10%\r100%", "\x1b]0;title\x07 größe")
    lines = page.locator(".log span")
    expect(lines).to_have_text([MARKUP, "red", "100%", "\\u001b]0;title\\u0007 größe"])
    assert page.locator("main img, main b").count() == 0
    say(*(f"step {n}" for n in range(5000)))
    expect(lines.last).to_have_text("step 4999")
    expect(lines.last).to_be_in_viewport()
    assert lines.count() == 2000
    answers.put(None)
    south.finish()
    expect(page.locator(".log-state")).to_contain_text("Ended")


def test_the_first_failure_is_shown_with_its_last_lines(page, south, submit):
    item = submit(training("crash", "llm", clusters=["south"]))
    page.goto("/#/workloads/llm/hyperjob/crash")
    expect(page.locator(".title .badge")).to_have_text("Running")
    lines = {"pod": "crash-0", "source": "a", "text": f"2030-01-01T00:00:00Z {MARKUP}\n".encode()}
    failure = {"lines": lines, "exit_code": 137, "reason": "OOMKilled", "seen_at": time.time()}
    attempt = {"workload_uid": item.metadata.uid, "child": "crash-trainer-0", "attempt": 1}
    south.connect(questions=("failures",))
    south.answer_next([{"failure": {"id": attempt, "failure": failure}}])
    expect(part(page, "First failure")).to_contain_text("south exited with code 137 (OOMKilled)")
    expect(part(page, "First failure").locator("pre")).to_have_text(MARKUP)
    page.get_by_role("link", name="All failures").click()
    expect(page.locator(".log span")).to_have_text([MARKUP])


def test_no_page_is_wider_than_a_phone(page):
    laptop = page.viewport_size
    page.set_viewport_size(PHONE)
    flow, waiting = "workloads/default/jobflow/nightly", "workloads/llm/hyperjob/scale-up"
    for path, sign in {"": ".cluster", flow: ".step", "workloads": ".pager", waiting: "li"}.items():
        page.goto(f"/#/{path}")
        expect(page.locator(sign).first).to_be_visible()
        assert page.evaluate("() => document.documentElement.scrollWidth") <= PHONE["width"], path
    page.set_viewport_size(laptop)


def test_a_token_is_refused_shows_only_its_namespaces_and_is_revoked(stranger, scene):
    page, token = stranger, new_token(scene, {"vision": "viewer"})
    sign_in(page, "größe")
    expect(page.locator(".notice")).to_contain_text("only ASCII")
    sign_in(page, token.secret[:-1])
    expect(page.locator(".notice")).to_contain_text(re.compile("Not signed in: (?!a token has)"))
    sign_in(page, token.secret)
    expect(page.locator(".caller")).to_have_text(f"token:{token.name}")
    expect(page.locator(".figure").nth(2)).to_have_text("Running1")
    expect(page.locator("main")).not_to_contain_text("scale-up")
    page.goto("/#/workloads")
    expect(names(page)).to_have_text(["detector", "ablation"])
    expect(page.get_by_label("Namespace").locator("option")).to_have_count(2)
    page.goto("/#/workloads/llm/hyperjob/pretrain?tab=logs")
    expect(page.locator(".empty")).to_contain_text("that takes the role viewer in namespace llm")

    page.goto("/#/workloads")
    expect(names(page)).to_have_count(2)
    scene.client.revoke_token(token.name)
    expect(page.locator(".sign-in .notice")).to_contain_text("revoked")
    assert page.evaluate("() => sessionStorage.length + localStorage.length") == 0


@pytest.mark.long
def test_the_command_opens_an_empty_hub_and_outlasts_its_restart(
    browser, hub, tmp_path, monkeypatch
):
    log = tmp_path / "dashboard.log"
    monkeypatch.setenv("BROWSER", "echo")
    command = spawn([*COMMAND, "dashboard", "--config", hub.config_path], log=log)
    try:
        link = until(lambda: re.search(r"(http://127.0.0.1:\d+)/\S+ticket=\S+\n", log.read_text()))
        with visiting(browser, link[1]) as page:
            page.goto(link[0].strip())
            expect(page.locator(".empty")).to_contain_text(["No clusters yet", "No queues yet"])
            assert "ticket" not in page.url
            page.get_by_role("button", name="Sign out").click()
            page.goto(link[0].strip())
            expect(page.locator(".notice")).to_contain_text("this link has been used")
            page.goto(re.search(r"\S+key=\S+", log.read_text())[0])
            expect(page.locator(".caller")).to_have_text("admin")
            assert hub.config.token not in link[0] + page.evaluate(
                "() => JSON.stringify(localStorage)"
            )
            page.goto("/#/nowhere")
            expect(page.locator(".empty")).to_contain_text("no such page")
            page.goto("/#/workloads")
            expect(page.locator(".empty")).to_contain_text("No workloads yet")
            hub.stop()
            expect(page.get_by_role("alert")).to_contain_text("may be out of date")
            hub.start().client.apply(job())
            expect(names(page)).to_have_text(["llm"])
            expect(page.get_by_role("alert")).to_be_hidden()
            command.send_signal(signal.SIGINT)
            assert command.wait(30) == 0
            expect(page.get_by_role("alert")).to_contain_text("server can't be reached")
    finally:
        command.kill()
    assert "Traceback" not in log.read_text()


@pytest.mark.long
@pytest.mark.timeout(900)
def test_the_list_stays_quick_with_10_000_workloads(browser, tmp_path):
    hub = hub_with_dashboard(tmp_path)
    try:
        for start in range(0, 10_000, 100):
            hub.client.apply([job(f"sweep-{n:05}") for n in range(start, start + 100)])
        until(lambda: hub.client.get("hyperjob", "sweep-09999").status.waiting, 300)
        with visiting(browser, hub.origin) as page:
            page.goto("/#/workloads")
            sign_in(page, hub.config.token)
            expect(page.get_by_label("Pages")).to_contain_text("of 10,000")
            views = {f"page={n}": f"sweep-{10_049 - 50 * n:05}" for n in (2, 50, 100, 200)}
            views |= {f"search=sweep-0{n}": f"sweep-0{n}999" for n in range(5)}
            took, spent = [], hub.cpu_seconds
            for query, first in views.items():
                began = time.monotonic()
                page.goto(f"/#/workloads?{query}")
                expect(names(page).first).to_have_text(first)
                took.append(time.monotonic() - began)
                assert names(page).count() == 50
            spent = (hub.cpu_seconds - spent) / len(views)
            print(f"a page: {statistics.median(took):.2f} s, and {spent:.3f} s of the hub's CPU")
            assert spent < 0.25
            assert statistics.median(took) < 2
    finally:
        hub.close()
