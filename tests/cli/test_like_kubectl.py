"""Compares formats, sorting and strategic patches with those of the real kubectl."""

import json
import os
import subprocess
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
import typer

from hyperfed import InvalidError
from hyperfed.edits.patches import patched
from hyperfed_cli.printers.views import Listing, View
from hyperfed_services.runtime.programs import find_programs


def thing(name, size, rank, **labels):
    children = [
        {"cluster": "west", "pods": 2, "ready": True, "share": 0.5},
        {"cluster": "e)a]st}", "pods": rank, "ready": False, "note": "a<b & é"},
        {"cluster": "north", "pods": 8, "ready": True, "more": {"pods": 1}},
    ]
    return {
        "apiVersion": "v1",
        "kind": "Thing",
        "metadata": {"name": name, "labels": {"example.com/team": "a", **labels}},
        "spec": {"size": size, "rank": rank, "list": [1, "two", [3]], "none": [], "void": None},
        "status": {"children": children},
    }


THINGS = [thing("job-10", "1Gi", 9), thing("job-9", "2G", 10, x="1"), thing("a", "500Mi", 1, x="0")]
LISTING = Listing(record=dict, name=str, row=dict)
PATHS = [
    "{.items[*].metadata.name}",
    "{$.items[0].metadata.labels.example\\.com/team}",
    "{.items[0].metadata.labels['example\\.com/team']}",
    "{.items[-1].metadata.name} {.items[1:].spec.rank} {.items[:2].spec.rank}",
    "{.items[::2].spec.rank}",
    "{.items[-2:].spec.rank} {.items[:-1].spec.rank} {.items[0].spec.none[*]}",
    "{.items[2,0].metadata.name} {.items[*]['metadata','spec'].rank}",
    '{range .items[*]}{.metadata.name}{"\\t"}'
    '{range .status.children[*]}[{.pods}]{end}{"\\u00e9"}{end}',
    "{range .items[0].spec.none[*]}never{end}{range .items[0].spec.list[*]}{@},{end}",
    '{.items[*].status.children[?(@.cluster=="west")].pods}',
    "{.items[*].status.children[?(@.cluster == 'e)a]st}')].pods}",
    "{.items[?(@.spec.rank>=9)].metadata.name} {.items[?(@.spec.rank!=9)].metadata.name}",
    "{.items[?(@.metadata.labels.x)].metadata.name}",
    "{.items[0].status.children[?(@.ready==true)].pods}",
    "{.items[0].status.children[?(@.share<0.75)].cluster} {.items[0].status.children[0].share}",
    "{.items[0].status.children[1]} {.items[0].spec.list} {.items[0].spec.void}",
    "{.items[0].status..pods} {.items[0].metadata.labels.*} {.items[0].absent.deeper}",
]


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """The real program, which reads the things from a small server."""
    resource = {"name": "things", "kind": "Thing", "namespaced": False, "verbs": ["list"]}
    pages = {
        "/api": {"kind": "APIVersions", "versions": ["v1"]},
        "/apis": {"kind": "APIGroupList", "apiVersion": "v1", "groups": []},
        "/api/v1": {"kind": "APIResourceList", "groupVersion": "v1", "resources": [resource]},
        "/api/v1/things": {"kind": "ThingList", "apiVersion": "v1", "items": THINGS},
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            page = pages.get(self.path.partition("?")[0])
            self.send_response(200 if page else 404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(page or {}).encode())

        def log_message(self, *_):
            pass

    program, home = find_programs("kubectl")["kubectl"], tmp_path_factory.mktemp("kubectl")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()

        def run(*words, given=""):
            command = [program, f"--server=http://127.0.0.1:{server.server_port}", *words]
            env = {"HOME": str(home), "PATH": os.environ["PATH"]}
            done = subprocess.run(command, input=given, env=env, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            return done.stdout

        yield run
        server.shutdown()


@pytest.fixture
def ours(capsys):
    def show(output, **options):
        View(output, **options).show(LISTING, THINGS, nothing="")
        return capsys.readouterr().out

    return show


def test_jsonpath(kubectl, ours):
    output = "jsonpath=" + "\n".join(PATHS)
    assert ours(output).split("\n") == kubectl("get", "things", "-o", output).split("\n")
    output = "jsonpath-as-json={.items[*].status.children[1]}{.items[*].absent}{.items[0].kind}"
    assert ours(output) == kubectl("get", "things", "-o", output)


@pytest.mark.parametrize(
    "field", [".metadata.name", "spec.size", "{.spec.rank}", ".metadata.labels.x"]
)
def test_sorted_custom_columns(kubectl, ours, field):
    columns = "NAME:metadata.name,X:{.metadata.labels.x},PODS:.status.children[*].pods"
    output = f"custom-columns={columns},ALL:.spec,VOID:.spec.void"
    theirs = kubectl("get", "things", "-o", output, "--sort-by", field)
    assert list(map(str.split, ours(output, sort_by=field).splitlines())) == list(
        map(str.split, theirs.splitlines())
    )


@pytest.mark.parametrize(
    "template",
    ["{.a", "{end}", "{items}", "{.a[x]}", "{.a[::0]}", "{.a[?(@.b=~'c')]}", "{range .a}" * 99, ""],
)
def test_a_faulty_template_is_refused_before_anything_is_fetched(template):
    with pytest.raises(typer.BadParameter):
        View(f"jsonpath={template}")


@pytest.mark.parametrize(
    "template", ["{.items[3]}", "{.kind[0]}", "{.items[?(@.spec.rank=='9')]}", "{.items[-4]}"]
)
def test_a_template_that_does_not_fit_is_an_error(ours, template):
    with pytest.raises(InvalidError):
        ours(f"jsonpath={template}")


def named(*names, **fields):
    return [{"name": name, **fields} for name in names]


def job_with(pod):
    return {"spec": {"template": {"spec": pod}}}


def test_a_strategic_patch(kubectl):
    ports = [{"containerPort": 80}, {"containerPort": 81}]
    parts = {"image": "i", "args": ["a"], "env": named(*"ABCD", value="1"), "ports": ports}
    pod = {"containers": named("main", "side", "last", **parts), "volumes": named("u", "v")}
    pod |= {"tolerations": [{"key": "a"}], "nodeSelector": {"a": "b"}, "hostname": "h"}
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "j"}} | job_with(pod)
    env = [*named("D", "NEW", "B", value="2"), {"name": "A", "$patch": "delete"}]
    side = {
        "name": "side",
        "args": ["b"],
        "env": env,
        "ports": [{"containerPort": 81, "name": "p"}],
    }
    patch = job_with(
        {
            "containers": [side, {"name": "new", "image": "n"}],
            "volumes": [{"$patch": "replace"}, {"name": "w"}],
            "tolerations": [{"key": "b"}],
            "nodeSelector": {"$patch": "replace", "c": "d"},
            "hostname": None,
        }
    )
    words = "patch", "--local", "-f", "-", "-o", "json", "-p", json.dumps(patch)
    assert patched(job, patch, "strategic") == json.loads(kubectl(*words, given=json.dumps(job)))
