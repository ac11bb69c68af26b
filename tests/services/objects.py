"""Builds small objects for tests against a hub."""

from hyperfed import registry
from tests.sdk.manifests.builders import group, hyperjob, manifest, task, with_metadata


def config_map(name="settings", value="1", **metadata):
    return with_metadata(manifest(registry.CONFIG_MAP, name, data={"key": value}), **metadata)


def secret(name="login", value="hunter2-hunter2"):
    return manifest(registry.SECRET, name, stringData={"password": value})


def job(name="llm", children=1, pods=1, gpus=8, pod=None, **fields):
    trainer = group(task(replicas=pods, gpus=gpus, pod=pod), replicas=children, **fields)
    return hyperjob(trainer, name=name)


def names(resources):
    return [resource.name for resource in resources]
