"""Tests the telemetry of the command, a hub and an agent, as processes, with an OTLP collector."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace

import pytest
import yaml

from hyperfed import NotFoundError
from hyperfed.telemetry import tracing
from hyperfed_services.runtime.processes import free_port, spawn
from tests.agent.objects import CLUSTER
from tests.collector import Collector, Scrape
from tests.e2e.builders import GPU, hyperjob, job_spec, manifest, queue, tuned
from tests.e2e.member import Member
from tests.services.agents import ScriptedAgent
from tests.services.hubs import COMMAND, Hub
from tests.services.replicas import Quorum, Replicas
from tests.support import ROOT, until

APPLY = "hyperfed.v1.ApiService/Apply"
ALERTS = ROOT / "deploy" / "alerts.yaml"
PROGRAM = """
import json, sys
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
import hyperfed

trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(sys.argv[2])))
with hyperfed.Client(sys.argv[1]) as hub, trace.get_tracer("x").start_as_current_span("own") as own:
    hub.apply(json.load(sys.stdin))
    print(f"{own.get_span_context().trace_id:032x}")
"""


def loopback():
    return f"127.0.0.1:{free_port()}"


@contextmanager
def exporting(url, **variables):
    """For the processes that start meanwhile."""
    tracing.join()  # This process reads the variables once, and is not to export.
    variables |= {"EXPORTER_OTLP_ENDPOINT": url, "BSP_SCHEDULE_DELAY": "50"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(f"OTEL_{name}", value)
        yield


@contextmanager
def real_agent(folder, kubeconfig, client, gateway, collector):
    """It exports over gRPC, and the rest over HTTP. Gives a namespace that is its to fill."""
    agent = SimpleNamespace(
        namespace=f"traced-{secrets.token_hex(3)}", metrics=loopback(), log=folder / "agent.log"
    )
    flags = {
        "hub": gateway,
        "kubeconfig": kubeconfig,
        "state-dir": folder / "agent",
        "join-token": client.create_join_token(CLUSTER).token,
        "lease-namespace": f"{agent.namespace}-agent",
        "metrics-listen": agent.metrics,
        "log-format": "json",
    }
    with closing(Member(CLUSTER, kubeconfig, folder)) as member:
        for name in (agent.namespace, flags["lease-namespace"]):
            member.request("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        with exporting(collector.grpc_url, EXPORTER_OTLP_PROTOCOL="grpc", METRICS_EXPORTER="none"):
            command = [*COMMAND, "agent", *(f"--{flag}={value}" for flag, value in flags.items())]
            process = spawn(command, log=agent.log)
        with process:
            try:
                until(
                    lambda: process.poll() or client.get("cluster", CLUSTER).status.phase == "Ready"
                )
                assert process.poll() is None, agent.log.read_text()
                yield agent
                for job in client.list("hyperjob", namespace=agent.namespace):
                    client.delete(job)
                until(lambda: not member.list("Job", agent.namespace))
            finally:
                process.kill()


@pytest.fixture(scope="module")
def site(tmp_path_factory, kubeconfig):
    folder, address = tmp_path_factory.mktemp("telemetry"), loopback()
    with ExitStack() as stack:
        collector = stack.enter_context(Collector())
        hub = Hub(folder, "--metrics-listen", address, "--log-format", "json")
        stack.callback(hub.close)
        with exporting(collector.http_url, METRIC_EXPORT_INTERVAL="500"):
            hub.start()
        running = real_agent(folder, kubeconfig, hub.client, hub.address, collector)
        yield SimpleNamespace(
            collector=collector,
            hub=hub,
            agent=stack.enter_context(running),
            scrape=lambda: Scrape(address),
        )


def run(command, given, **variables):
    done = subprocess.run(
        list(map(str, command)),
        input=json.dumps(given),
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def apply_traced(config, namespace, collector):
    """Runs `hyperfed apply` as a step of a pipeline, and gives the spans of the whole trace."""
    trace, step = secrets.token_hex(16), secrets.token_hex(8)
    run(
        [*COMMAND, "apply", "--config", config, "-n", namespace, "-f", "-"],
        hyperjob("traced", on=CLUSTER, resource="cpu", each=1),
        OTEL_EXPORTER_OTLP_ENDPOINT=collector.http_url,
        OTEL_BSP_EXPORT_TIMEOUT="30000",
        TRACEPARENT=f"00-{trace}-{step}-01",
    )
    until(lambda: {"Apply", APPLY, "store", "place", "create Job"} <= collector.trace(trace).keys())
    spans = collector.trace(trace)
    assert spans["Apply"].parent == step
    assert spans[APPLY].parent == spans["Apply"].id
    assert spans["store"].parent == spans[APPLY].id
    assert spans["place"].parent == spans["create Job"].parent == spans["store"].id
    assert spans["Apply"].start < spans["place"].start < spans["create Job"].start
    assert spans["place"].attributes["hyperfed.clusters"] == [CLUSTER]
    assert spans["create Job"].attributes["hyperfed.object"] == "traced-g-0"
    assert not any(span.failed for span in spans.values())
    return spans


def test_one_trace_runs_from_the_command_to_the_agents_create(site):
    spans = apply_traced(site.hub.config_path, site.agent.namespace, site.collector)
    services = [spans[name].service for name in ("Apply", APPLY, "place", "create Job")]
    assert services == ["hyperfed-client", "hyperfed-hub", "hyperfed-hub", "hyperfed-agent"]

    lines = [json.loads(line) for line in site.agent.log.read_text().splitlines()]
    [line] = [line for line in lines if line.get("span_id") == spans["create Job"].id]
    assert line["message"].startswith("create Job")
    assert (line["level"], line["trace_id"]) == ("info", spans["Apply"].trace)

    scrape = Scrape(site.agent.metrics)
    assert scrape("agent_requests_total", verb="create", code="200") >= 1
    assert scrape("agent_leading") == scrape("agent_connected") == 1


@pytest.mark.long
def test_a_programs_own_trace_takes_in_ours(site):
    job = hyperjob("own", on=CLUSTER, resource="cpu", each=1)
    job["metadata"]["namespace"] = site.agent.namespace
    url = f"{site.collector.http_url}/v1/traces"
    trace = run([sys.executable, "-c", PROGRAM, site.hub.config_path, url], job).strip()
    until(lambda: "create Job" in site.collector.trace(trace))
    spans = site.collector.trace(trace)
    assert spans["Apply"].parent == spans["own"].id


@pytest.mark.long
def test_the_trace_is_whole_with_the_services_apart(tmp_path, kubeconfig):
    with (
        Collector() as collector,
        Quorum(tmp_path, size=1) as etcd,
        Replicas(tmp_path, etcd) as hubs,
    ):
        parts, addresses = ("api", "controller", "gateway", "aggregator"), {}
        with exporting(collector.http_url):
            for part in parts:
                addresses[part] = loopback()
                hubs.add("--only", part, "--metrics-listen", addresses[part]).launch()
        api, _, gateway, _ = (hub.start() for hub in hubs.all)
        with real_agent(tmp_path, kubeconfig, api.client, gateway.address, collector) as agent:
            spans = apply_traced(api.folder / "config.yaml", agent.namespace, collector)
            connected = [Scrape(addresses[part])("agents_connected") for part in parts]
    assert spans["store"].service == "hyperfed-api"
    assert spans["place"].service == "hyperfed-controller"
    assert connected == [None, 1, None, None]


def queued(name, **options):
    job = hyperjob(name, 2, on="small", **options)
    job["spec"]["replicatedJobs"][0]["templateSpec"]["queue"] = "research"
    return tuned(job, termination_delay="0s")


def spans_of(site, job):
    uid = job.to_dict()["metadata"]["uid"]
    spans = site.collector.spans
    return {s.name: s for s in spans if s.attributes.get("hyperfed.workload.uid") == uid}


@pytest.fixture(scope="module")
def history(site):
    """Scrapes while a job waits for another, and after it was placed and then recycled."""
    hub, seen = site.hub.client, SimpleNamespace()
    with closing(ScriptedAgent(site.hub, "small", nodes=3)) as small:
        small.connect().ready()
        hub.apply(queue("research", 20), queued("first"))
        hub.wait("hyperjob/first", condition="Running", timeout=60)
        [seen.second] = hub.apply(queued("second"))
        until(lambda: site.scrape()("queue_oldest_wait_seconds", queue="research") > 0.2)
        seen.waiting = site.scrape()
        small.finish()
        hub.wait(seen.second, condition="Running", timeout=60)
        small.lose_pods()
        until(lambda: site.scrape()("recycles_total", cluster="small"))
        seen.after = site.scrape()
    until(lambda: site.scrape()("cluster_ready", cluster="small") == 0)
    seen.gone = site.scrape()
    return seen


def test_gauges_follow_clusters_queues_and_agents(history):
    scrape = history.waiting
    assert scrape("cluster_gpus", cluster="small", resource=GPU) == 24
    assert scrape("cluster_free_gpus", cluster="small") == 8
    assert scrape("cluster_nodes", cluster="small") == 3
    assert scrape("queue_used_gpus", queue="research") == 16
    assert scrape("queue_quota_gpus", queue="research") == 20
    assert scrape("queue_depth", queue="research") == 1
    assert scrape("queue_depth", queue="default") == 0
    assert scrape("leader", role="controller") == scrape("store_up") == 1
    assert (scrape("agents_connected"), history.gone("agents_connected")) == (2, 1)
    assert history.after("workloads", phase="Completed") == 1


def test_waits_placements_and_recycles_are_counted(site, history):
    before, after = history.waiting, history.after
    assert before("recycles_total", cluster="small") == 0
    assert after("recycles_total", cluster="small") == 1
    assert after("workload_events_total", reason="Recycled") == 1
    assert after("workloads_finished_total", outcome="Completed") == 1
    assert before("queue_wait_seconds_count", queue="research") == 1
    assert before("queue_wait_seconds_sum", queue="research") == 0
    assert after("queue_wait_seconds_sum", queue="research") > 0.2
    assert after("placement_latency_seconds_count") > before("placement_latency_seconds_count")
    assert "queue" in until(lambda: spans_of(site, history.second))
    until(lambda: "hyperfed_queue_depth" in site.collector.metric_names)


def test_time_spent_suspended_is_no_latency(site):
    hub, namespace = site.hub.client, site.agent.namespace
    later = tuned(hyperjob("later", on=CLUSTER, resource="cpu", each=1), suspend="true")
    [job] = hub.apply(later, namespace=namespace)
    until(lambda: site.scrape()("workloads", phase="Suspended"))
    hub.resume(job)
    place = until(lambda: spans_of(site, job).get("place"))
    patch = until(lambda: site.collector.trace(place.trace).get("hyperfed.v1.ApiService/Patch"))
    assert place.start > patch.start


def test_a_flows_steps_continue_its_trace(site):
    api, hub = "flow.volcano.sh/v1alpha1", site.hub.client
    template = manifest(api, "JobTemplate", "step", spec=job_spec(resource="cpu", each=1))
    flow = manifest(api, "JobFlow", "flow", spec={"flows": [{"name": "step"}]})
    *_, flow = hub.apply(template, flow, namespace=site.agent.namespace)

    def creates():
        return [
            s for s in site.collector.spans if s.attributes.get("hyperfed.object") == "flow-step"
        ]

    trace = until(creates)[0].trace
    until(lambda: {APPLY, "place"} <= site.collector.trace(trace).keys())
    hub.delete(flow)


def test_a_failed_call_is_counted_by_its_code(site):
    with pytest.raises(NotFoundError):
        site.hub.client.get("hyperjob", "nothing")
    until(lambda: site.scrape()("calls_total", method="Get", code="NOT_FOUND"))

    def span():
        status = "rpc.response.status_code"
        return [s for s in site.collector.spans if s.attributes.get(status) == "NOT_FOUND"]

    assert not until(span)[0].failed, "the fault is the caller's"


def test_the_hub_logs_only_json(site):
    lines = [json.loads(line) for line in site.hub.log.splitlines()]
    assert {line["service"] for line in lines} == {"hyperfed-hub"}
    assert not [line for line in lines if "exception" in line]


def test_alerts_and_docs_name_real_metrics(site, history):
    scrapes = history.waiting, history.after, Scrape(site.agent.metrics)
    real = {sample.name for scrape in scrapes for sample in scrape.samples}
    [group] = yaml.safe_load(ALERTS.read_text())["groups"]
    used = set(re.findall(r"hyperfed_\w+", " ".join(rule["expr"] for rule in group["rules"])))
    assert used
    assert not used - real
    docs = (ROOT / "docs" / "reference" / "telemetry.md").read_text()
    ours = {re.sub("^hyperfed_|_(bucket|count|sum)$", "", n) for n in real if "hyperfed_" in n}
    assert not {name for name in ours if f"`{name}`" not in docs}


@pytest.mark.long
def test_promtool_passes_the_metrics_and_the_alerts(site, history):
    if not (promtool := shutil.which("promtool")):
        pytest.skip(
            "promtool is not on PATH; Debian's prometheus has it, and conda-forge's doesn't"
        )
    subprocess.run([promtool, "check", "metrics"], input=history.after.text, text=True, check=True)
    subprocess.run([promtool, "check", "rules", ALERTS], check=True)
    subprocess.run([promtool, "test", "rules", ROOT / "tests" / "alerts.yaml"], check=True)
