"""Tests what users of kubectl expect: bare names, a default namespace, formats and spellings."""

import json
from dataclasses import replace

import pytest

from hyperfed import Client, registry
from hyperfed.config import ClientConfig
from tests.cli.test_completion import offered
from tests.sdk.manifests.builders import manifest, vcjob, with_metadata
from tests.services.access.callers import new_token
from tests.services.objects import config_map, job, names, secret
from tests.support import until


def test_a_bare_name_means_the_one_job_of_that_name(cli, client, monkeypatch):
    others = secret("sft"), manifest(registry.QUEUE, "sft"), config_map("only")
    client.apply(job("sft"), job("twin"), vcjob(name="twin"), job("secret"), *others)
    assert cli("get sft -o name").out == "hyperjob/sft\n"
    assert json.loads(cli("get sft -o json").out)["kind"] == "HyperJob"
    for command in ("describe", "tree", "suspend", "wait --for=condition=Suspended", "resume"):
        assert "sft" in cli(f"{command} sft").out
    assert "use hyperjob/twin or vcjob/twin" in cli("delete sft twin", status=1).err
    assert "did you mean hyperjob/sft?" in cli("logs -f job/sft", status=1).err
    assert cli("get secret -o name").out == "secret/sft\n"

    monkeypatch.setattr("hyperfed_cli.completion.lookups._PATIENCE_SECONDS", 30)
    assert offered(cli, "logs ") == ["sft", "twin"]
    assert offered(cli, "delete sft ") == ["twin"]
    assert offered(cli, "get sf") == ["sft"]
    assert offered(cli, "logs sft --child ") == ["sft-trainer-0"]

    for line in ("confgmap sft", "ingress sft --ignore-not-found", "pod sft", "sft secret"):
        cli(f"delete {line}", status=2)
    cli("delete only", status=1)
    assert cli("delete sft").out == "hyperjob/sft deleted\n"
    assert cli("delete sft --ignore-not-found")[1:] == ("", "")
    cli("wait sft --for=delete")
    cli("delete rayjob1 --ignore-not-found")
    assert [len(client.list(kind)) for kind in ("secret", "cm")] == [1, 1]
    assert "sft" in names(client.list("queue"))


def test_a_miss_names_near_jobs_and_only_namespaces_that_the_caller_may_see(cli, client, hub):
    client.apply(job("pretrain"))
    for namespace in ("lab", "private"):
        client.apply(job("eval"), namespace=namespace)
    assert "(did you mean pretrain?)" in cli("logs retrain", status=1).err
    assert "there is one in namespace lab, private" in cli("logs eval", status=1).err
    token = new_token(hub, {"default": "viewer", "lab": "viewer"})
    replace(hub.config, token=token.secret).save(cli_config := hub.folder / "viewer.yaml")
    assert cli("logs eval --config", cli_config, status=1).err.endswith("in namespace lab\n")


@pytest.mark.variant
def test_a_miss_among_many_jobs_fetches_a_bounded_number_of_names(client):
    client.apply([vcjob(name=f"job-{n:03}") for n in range(220)])
    assert client.job_names("job-21") == [f"job-{n}" for n in range(210, 220)]
    assert len(client.job_names()) == 200
    client.delete_many(client.list("vcjob"))


def test_the_default_namespace(cli, client, hub, write, tmp_path, monkeypatch):
    hub.config.save(path := tmp_path / "config.yaml")
    path.write_text("# Mine.\n" + path.read_text())
    monkeypatch.setenv("HYPERFED_CONFIG", str(path))
    assert cli("config namespace").out == "default\n"
    cli("config set-context --current --namespace=lab")
    cli("config namespace Not_Valid", status=1)
    assert (cli("config namespace").out, path.read_text()[:7]) == ("lab\n", "# Mine.")
    assert hub.config.token not in cli("config view").out

    write("a.yaml", config_map("a"), config_map("b", namespace="other"), manifest(registry.QUEUE))
    cli("apply -f a.yaml")
    assert cli("get cm -o name").out == "configmap/a\n"
    assert cli("-n=other get cm -o=name").out == "configmap/b\n"
    with Client() as own:
        made = own.apply(config_map("c"), config_map("d", namespace="other"))
        assert [item.namespace for item in made] == ["lab", "other"]
    cli("delete -f a.yaml")
    assert names(client.list("cm", all_namespaces=True)) == ["c", "d"]

    hub.config.renew(path)
    assert ClientConfig.load(path).namespace == "lab"
    cli("token create of-the-lab --role submitter --save theirs.yaml")
    # A client of the first release refuses a setting that it doesn't know.
    for written in (tmp_path / "theirs.yaml", hub.config_path):
        assert "namespace:" not in written.read_text()
    assert cli("get cm -o name --config theirs.yaml").out == "configmap/c\n"
    write("b.yaml", config_map("e"))
    assert "lab" in cli("apply -f b.yaml -o yaml --config theirs.yaml").out
    cli("token revoke of-the-lab")
    cli("config namespace", "")
    assert "namespace:" not in path.read_text()


@pytest.mark.variant
def test_formats_on_every_sort_of_list(cli, client, member, tmp_path):
    member("west")
    llm, _ = client.apply(with_metadata(job(), labels={"x.io/team": "a"}), job("huge", gpus=64))
    cli("wait llm --for=jsonpath={.status.children[?(@.cluster=='west')].phase}=Running")
    assert cli("get llm -ojsonpath={.status.phase}").out == "Running"
    assert cli("get hj --field-selector status.phase!=Running -o name").out == "hyperjob/huge\n"
    columns = "-o custom-columns=N:.metadata.name,P:.status.phase --no-headers"
    assert cli(f"get all --sort-by .status.phase {columns}").rows == [
        ["huge", "Pending"],
        ["llm", "Running"],
    ]
    heading, row = cli("get llm -L x.io/team --show-labels").rows
    assert (heading[-3:], row[6:8]) == (["TEAM", "LABELS", "MESSAGE"], ["a", "x.io/team=a"])
    (tmp_path / "columns").write_text("NAME CLUSTER\nmetadata.name cluster\n")
    assert cli("get no -o custom-columns-file=columns").rows[1] == ["west-0", "west"]
    assert cli("get node/west-1 -o name").out == "west/west-1\n"
    assert cli("get all,cluster -o name").out == "hyperjob/huge\nhyperjob/llm\ncluster/west\n"
    assert cli("get gpus -o jsonpath={.items[*].total}").out == "16"
    assert "nothing has the field .stauts" in cli("get hj --sort-by .stauts").err
    assert (
        "can't select by status.phse" in cli("get hj --field-selector status.phse=A", status=2).err
    )
    assert "to meet {.status.phase}=Running; it is Pending" in (
        cli("wait huge --for=jsonpath={.status.phase}=Running --timeout=0", status=1).err
    )

    chosen = "delete hj --field-selector status.phase=Pending"
    assert cli(f"{chosen} --dry-run=client").out == "hyperjob/huge deleted (dry run)\n"
    assert cli(f"{chosen} --dry-run=none --wait=false").out == "hyperjob/huge deleted\n"
    until(lambda: names(client.list("hj")) == [llm.name])


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("top nodes", "get gpus"),
        ("cancel sft", "suspend JOB"),
        ("config use-context a", "--config"),
        ("get hj --context=a", "--config"),
        ("delete pod a", "get pods"),
        ("create job a", "hyperfed run"),
        ("apply -f a --dry-run=maybe", "--dry-run"),
    ],
)
def test_what_is_missing_names_its_replacement(offline, line, advice):
    assert advice in offline(line, status=2).err


def test_version_and_api_resources_need_no_hub(offline):
    assert offline("version --client").out == offline("--version").out
    assert ["hyperjob", "hj"] in [row[:2] for row in offline("api-resources").rows]
