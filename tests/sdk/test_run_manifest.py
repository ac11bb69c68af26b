"""Tests the manifest that `run` builds, and its setup script in a real shell."""

import json
import os
import random
import re
import shutil
import subprocess
import sys

import pytest

from hyperfed.errors import InvalidError
from hyperfed.run.manifest import run_manifest
from hyperfed.run.naming import generated_name

PIECES = ["$", "$$", "$(", ")", "$(A)", "$(PYTHONUNBUFFERED)", "${A}", "`id`", "A", "é", "*"]
PIECES += [" ", "\n", "\t", "'", '"', "\\", ";", "-", "=", "#", "%s"]
PRINT = "import json, os, sys; print(json.dumps([sys.argv[1:], os.environ.get('B')]))"


def build(command=("true",), **options):
    return run_manifest(command, **{"name": "job"} | options).manifest


def template_of(manifest):
    return manifest["spec"]["replicatedJobs"][0]["templateSpec"]


def container_of(manifest):
    return template_of(manifest)["tasks"][0]["template"]["spec"]["containers"][0]


def expanded(text, known):
    """The kubelet's rule, one character at a time. A reference that it doesn't know stays."""
    result = ""
    while text:
        if text[:2] == "$$":
            result, text = result + "$", text[2:]
        elif text[:2] == "$(" and ")" in text:
            name, _, text = text[2:].partition(")")
            result += known.get(name, f"$({name})")
        else:
            size = 2 if text[0] == "$" else 1
            result, text = result + text[:size], text[size:]
    return result


def as_started(manifest):
    container, env = container_of(manifest), {}
    for variable in container["env"]:
        env[variable["name"]] = expanded(variable["value"], env)
    return [expanded(word, env) for word in container["command"]], env


def execute(manifest, shell="sh"):
    words, env = as_started(manifest)
    if not (program := shutil.which(shell)):
        pytest.skip(f"needs {shell}")
    env |= {"PATH": os.defpath}
    return subprocess.run(words, executable=program, env=env, capture_output=True, text=True)


def texts(rng, count):
    return ["".join(rng.choices(PIECES, k=rng.randrange(7))) for _ in range(count)]


def test_the_oracle_expands_as_the_kubelet_does():
    text = "$(A) $$(A) $$$(A) $(B) $($$) $A $(A $"
    assert expanded(text, {"A": "1"}) == "1 $(A) $1 $(B) $($$) $A $(A $"


def test_arguments_and_values_arrive_unchanged():
    rng = random.Random(1)
    for _ in range(100):
        command, env = ["x", *texts(rng, 20)], dict(zip("ABCDE", texts(rng, 5), strict=True))
        assert as_started(build(command, env=env)) == (command, env | {"PYTHONUNBUFFERED": "1"})


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_they_do_after_a_setup_too_whose_variables_last(shell):
    arguments, value = texts(random.Random(2), 300), "".join(PIECES)
    setup = ['export B="$A"; set -- other words # and a comment', 'B="$B$(echo !)"']
    command = [sys.executable, "-S", "-c", PRINT, *arguments]
    done = execute(build(command, env={"A": value}, setup=setup), shell)
    assert json.loads(done.stdout) == [arguments, f"{value}!"]


@pytest.mark.parametrize("shell", ["sh", "bash"])
@pytest.mark.parametrize(
    ("setup", "code"),
    [("sh -c 'exit 7'\necho later", 7), (["false && true", "true"], 1), ("exit 0", 1)],
)
def test_a_setup_that_fails_or_exits_ends_the_pod(shell, setup, code):
    done = execute(build(["echo", "ran"], setup=setup), shell)
    assert (done.returncode, done.stdout) == (code, "")
    assert "--setup ended" in done.stderr


def test_every_option_reaches_the_manifest():
    manifest = build(
        bundle=f"sha256:{'0' * 64}",
        image="mine",
        gpus=4,
        array="0-9%2",
        env={"PYTHONUNBUFFERED": "0"},
        secrets=["all", "TOKEN=hf/token"],
        cpu=0.5,
        memory_per_gpu="8Gi",
        queue="q",
        priority="p",
        time_limit="1-00:00:00",
        clusters=["a", "b"],
        volumes=["data:/in:ro", "data:/out/"],
    )
    notes = manifest["metadata"]["annotations"]
    assert {key.removeprefix("hyperfed.io/"): text for key, text in notes.items()} == {
        "gpus": "4",
        "memory-per-gpu": "8Gi",
        "array": "0-9%2",
        "time-limit": "1-00:00:00",
        "on-pod-failure": "Fail",
        "termination-delay": "30s",
        "workdir": f"sha256:{'0' * 64}",
    }
    template = template_of(manifest)
    assert (template["queue"], template["priorityClassName"]) == ("q", "p")
    assert manifest["spec"]["replicatedJobs"][0]["clusterNames"] == ["a", "b"]
    assert template["tasks"][0]["template"]["spec"]["volumes"] == [
        {"name": "shm", "emptyDir": {"medium": "Memory"}},
        {"name": "volume-0", "persistentVolumeClaim": {"claimName": "data"}},
    ]
    assert container_of(manifest) == {
        "name": "main",
        "image": "mine",
        "command": ["true"],
        "env": [
            {"name": "PYTHONUNBUFFERED", "value": "0"},
            {"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "hf", "key": "token"}}},
        ],
        "envFrom": [{"secretRef": {"name": "all"}}],
        "resources": {"requests": {"cpu": "0.5"}},
        "volumeMounts": [
            {"name": "shm", "mountPath": "/dev/shm"},
            {"name": "volume-0", "readOnly": True, "mountPath": "/in"},
            {"name": "volume-0", "mountPath": "/out"},
        ],
    }


@pytest.mark.parametrize(
    ("line", "distributed"),
    [
        ("torchrun train.py", True),
        ("/opt/conda/bin/torchrun --max-restarts 2 -m train --standalone", True),
        ("torchrun -r 3 -t3 --role=a --no_python train --master-port 1", True),
        ("python3.12 -u -W ignore -m torch.distributed.run train.py", True),
        ("python -mtorch.distributed.launch train.py", True),
        ("python train.py -m torch.distributed.run", False),
        ("python -m pip install torchrun", False),
        ("accelerate launch train.py", False),
    ],
)
def test_only_torchrun_gets_the_plugin_unasked(line, distributed):
    assert ("plugins" in build(line.split(), gpus=16)["spec"]) == distributed
    assert "pytorch" in build(line.split(), gpus=16, distributed=True)["spec"]["plugins"]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["sh", "-c", "torchrun train.py"], "add --distributed"),
        (["torchrun", "--nproc_per_node=8", "train.py"], "COMMAND: fixes --nproc-per-node"),
    ],
)
def test_doubtful_commands_get_a_warning(command, words):
    [warning] = run_manifest(command, name="job", gpus=16).warnings
    assert words in str(warning)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"command": "python train.py"}, "COMMAND: must be a program"),
        ({"command": ["a", "\udcff"]}, "COMMAND: must be UTF-8"),
        (
            {
                "command": [
                    "torchrun",
                    "--standalone",
                    "--nproc-per-node",
                    "2",
                    "--nnode=2",
                    "--node_rank",
                    "0",
                    "a",
                ]
            },
            "leave out torchrun's --standalone, --nnode, --node_rank (",
        ),
        ({"name": "Job"}, "--name: "),
        ({"name": "a" * 60}, "--name: has 60 characters"),
        ({"image": ""}, "--image: "),
        ({"gpus": "H100:x"}, "--gpus: "),
        ({"array": "9-1"}, "--array: "),
        ({"time_limit": "90"}, "--time-limit: '90' is ambiguous"),
        ({"env": {"A B": ""}}, "--env: "),
        ({"env": {"A": 1}}, "--env A: takes strings"),
        ({"env": {"A": ""}, "secrets": ["A=s/k"]}, "--secret: A is set twice"),
        ({"cpu": "many"}, "--cpu: "),
        ({"memory": "64"}, "give it a unit"),
        ({"cpus_per_gpu": 2}, "--cpus-per-gpu: needs --gpus"),
        ({"queue": "A B"}, "--queue: "),
        ({"priority": "A B"}, "--priority: "),
        ({"clusters": [""]}, "--cluster: "),
        ({"volumes": ["./data:/data"]}, "--workdir sends a folder"),
        ({"volumes": ["a:/dev/shm"]}, "is mounted already"),
    ],
)
def test_a_fault_names_its_flag(options, words):
    with pytest.raises(InvalidError, match=re.escape(words)):
        build(**options)


def test_a_secrets_value_given_by_mistake_is_not_shown():
    with pytest.raises(InvalidError, match="--secret") as refused:
        build(secrets=["HF_TOKEN=hunter2"])
    assert "hunter2" not in str(refused.value)


@pytest.mark.parametrize(
    ("line", "folder", "stem"),
    [
        ("torchrun src/01_Fine_Tune.py --config a.py", "/x/repo", "fine-tune"),
        ("python -m torch.distributed.run -m lab.sft", None, "sft"),
        ("make train", "/x/My Repo", "my-repo"),
        ("/usr/bin/nvidia-smi", "/", "nvidia-smi"),
        ("日本.py", None, "py"),
        (f"{'long-' * 20}.sh", None, "long-long-long-lon"),
    ],
)
def test_a_generated_name_suits_the_largest_job(line, folder, stem):
    name = generated_name(line.split(), folder)
    assert name[:-6] == stem
    assert (
        build(name=name, gpus=4096, distributed=True, array="0-99999")["metadata"]["name"] == name
    )
