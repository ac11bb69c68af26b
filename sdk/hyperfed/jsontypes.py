"""Defines the type of a Kubernetes object, or any part of one, as plain data."""

from typing import Any

Json = dict[str, Any]
