"""Defines the options of a job that runs one command."""

import os
from collections.abc import Mapping, Sequence
from typing import TypedDict

DEFAULT_IMAGE = "docker.io/pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime"
IMAGE_VARIABLE = "HYPERFED_RUN_IMAGE"


class JobOptions(TypedDict, total=False):
    """The same choices as the flags of `hyperfed run`. None counts as not given."""

    image: str | None
    gpus: int | str | None
    """The total of all pods, such as 8 or "H100:16,A100:32"."""
    distributed: bool
    """The command may run in several pods although it isn't torchrun."""
    array: str | None
    env: Mapping[str, str]
    secrets: Sequence[str]
    """Each is a Secret's name, or "VARIABLE=SECRET/KEY"."""
    cpu: int | float | str | None
    memory: str | None
    """Both for each pod."""
    cpus_per_gpu: int | float | str | None
    memory_per_gpu: str | None
    queue: str | None
    priority: str | None
    """The name of a PriorityClass."""
    time_limit: str | None
    clusters: Sequence[str]
    volumes: Sequence[str]
    """Each is "CLAIM:PATH" or "CLAIM:PATH:ro"."""
    setup: Sequence[str]
    """Shell commands that run before the command, in each pod."""


def default_image() -> str:
    return os.environ.get(IMAGE_VARIABLE) or DEFAULT_IMAGE


def each_of(given: Sequence[str] | None) -> list[str]:
    """A lone string is a sequence of strings to a type checker, and is meant as one item."""
    return [given] if isinstance(given, str) else list(given or ())
