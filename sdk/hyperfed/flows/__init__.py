"""Reads a JobFlow as a graph of steps, and builds the workload of each step."""

from hyperfed.flows.flow import Flow, Repeat, Step, When, read_flow
from hyperfed.flows.probe import Probe, read_probes, write_probes
from hyperfed.flows.rendering import probes_of, render_step

__all__ = [
    "Flow",
    "Probe",
    "Repeat",
    "Step",
    "When",
    "probes_of",
    "read_flow",
    "read_probes",
    "render_step",
    "write_probes",
]
