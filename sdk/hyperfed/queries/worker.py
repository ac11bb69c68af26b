"""Runs jq in a worker process. It imports nothing of hyperfed.

A request is a line of JSON, and each of its expressions is answered by one. jq can't be
interrupted, so a limit ends this process, and the missing answer tells who was at fault.
"""

import json
import os
import resource
import signal
import sys
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any

CPU_SECONDS = 2
MEMORY_MIB = 256
MAX_RESULTS = 1000
MAX_ANSWER_MIB = 4
"""This limit, like that on time, is for all expressions of a request together."""

_MIB = 1024 * 1024


def _confine() -> None:
    os.environ.clear()
    # Without descriptors, jq's `import` and `include` can open nothing.
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_CORE):
        resource.setrlimit(limit, (0, 0))
    with suppress(ValueError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_MIB * _MIB,) * 2)


def _depth_exceeds(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_depth_exceeds(item, levels - 1) for item in items)


def _answer(program: Any, text: str | None) -> dict[str, Any]:
    values = [] if text is None else list(islice(program.input_text(text), MAX_RESULTS + 1))
    if len(values) > MAX_RESULTS:
        return {"error": f"gives more than {MAX_RESULTS:,} results"}
    if _depth_exceeds(values, 101):
        return {"error": "gives a result that is nested too deeply"}
    return {"values": values}


def main() -> None:
    sys.path.append(sys.argv[1])
    import jq

    compiled = lru_cache(maxsize=256)(jq.compile)
    _confine()
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        expressions, text = json.loads(line)
        room = MAX_ANSWER_MIB * _MIB
        for expression in expressions:
            try:
                answer = json.dumps(_answer(compiled(expression), text), allow_nan=False)
            except ValueError as error:
                answer = json.dumps({"error": str(error).partition("\n")[0][:200] or "fails"})
            if len(answer) > room:
                answer = json.dumps({"error": f"gives more than {MAX_ANSWER_MIB} MiB"})
            room = max(room - len(answer), 4096)
            print(answer, flush=True)
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    main()
