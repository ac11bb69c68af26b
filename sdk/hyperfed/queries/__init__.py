"""Runs users' jq expressions in a separate process, with limits on time and memory."""

from hyperfed.queries.evaluation import Answer, NeedsJqError, RunawayError, evaluate, syntax_faults

__all__ = ["Answer", "NeedsJqError", "RunawayError", "evaluate", "syntax_faults"]
