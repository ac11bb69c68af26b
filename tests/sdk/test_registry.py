import pytest

from hyperfed import registry
from hyperfed.errors import InvalidError
from hyperfed.registry import find_kind, kind_of


@pytest.mark.parametrize("kind", registry.KINDS, ids=lambda kind: kind.key)
def test_every_word_of_a_kind_means_that_kind_alone(kind):
    words = (kind.key, kind.name, kind.plural.upper(), *kind.short_names)
    if kind is registry.BATCH_JOB:
        words = ("batchjob", "batchjobs", "job.batch", "jobs.v1.batch")
    assert {find_kind(word) for word in words} == {kind}
    assert kind_of({"apiVersion": kind.api_version, "kind": kind.name}) is kind


@pytest.mark.parametrize("word", ["job", "vcjobs", "jobs.batch.volcano.sh"])
def test_job_means_volcanos(word):
    assert find_kind(word) is registry.VCJOB


def test_an_unknown_word():
    with pytest.raises(InvalidError, match="did you mean hyperjob"):
        find_kind("hyprjob")
    with pytest.raises(InvalidError, match="use hyperjob, vcjob"):
        find_kind("ingress")


@pytest.mark.parametrize(
    ("obj", "expected"),
    [
        ({}, "kind: is required"),
        ({"kind": ["Job"]}, "kind: must be a string"),
        ({"kind": "Secret"}, r"apiVersion: is required \(did you mean apiVersion: v1"),
        ({"apiVersion": "v1", "kind": "configmap"}, "kind: ConfigMap"),
        ({"apiVersion": "apps/v1", "kind": "DaemonSet"}, "hyperfed holds HyperJob"),
    ],
)
def test_an_unknown_type(obj, expected):
    with pytest.raises(InvalidError, match=expected):
        kind_of(obj)
