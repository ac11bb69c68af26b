"""Bounds the work and the memory of a compiled expression, without running it.

The library limits only the number of loop iterations, and a few nested `cel.bind`s can double a
string until it fills the memory. So, as Kubernetes does, we work out the worst case for the largest
device that the API allows. A unit is about ten nanoseconds, or a byte.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from hyperfed.dra.cel.functions import FUNCTIONS
from hyperfed.v1.cel_pb2 import CelCall, CelLoop, CelNode

MOST_COST = 1_000_000

_STEP = 10
_DEEPEST = 6
_PYTHON_CALL = 1000
_IN_PYTHON = frozenset(function.name for function in FUNCTIONS)
_LOOKUPS = frozenset({"_[_]", "_[?_]", "_?._"})
_CHOICES = frozenset({"_?_:_", "orValue", "or", "value", "dyn", "optional.of"})
_SCALAR_RESULTS = frozenset(
    {"_&&_", "_||_", "!_", "_==_", "_!=_", "_<_", "_<=_", "_>_", "_>=_", "@in", "size", "hasValue"}
    | {"@not_strictly_false", "startsWith", "endsWith", "contains", "indexOf", "lastIndexOf"}
)
_SEARCHES = frozenset({"contains", "indexOf", "lastIndexOf", "split", "replace"})
_REPEAT = re.compile(r"\{(?:\d*,)?(\d{1,4}),?\}")
_MOST_REPEATS = 1000


class _Size(NamedTuple):
    """The most characters, items or entries of a value, and the sizes of what it holds."""

    length: int = 0
    item: "_Size | None" = None
    """What an index gives."""
    each: "_Size | None" = None
    """What a loop gives: an item of a list, or a key of a map."""
    weight: int = 1
    """Its bytes, with all that it holds."""
    depth: int = 0


def _sized(length: int, item: _Size | None = None, each: _Size | None = None) -> _Size:
    own = 1 + (item.weight + 24 if item else 0) + (each.weight if each and each is not item else 0)
    depth = 1 + max(item.depth if item else 0, each.depth if each else 0)
    if (weight := 1 + length * own) > MOST_COST or depth > _DEEPEST:
        raise OverflowError
    return _Size(length, item, each, weight, depth)


def _widest(sizes: Iterable[_Size | None]) -> _Size | None:
    given = list({id(size): size for size in sizes if size}.values())
    if len(given) < 2:
        return given[0] if given else None
    item = _widest(size.item for size in given)
    lists = all(size.each is size.item for size in given)
    each = item if lists else _widest(size.each for size in given)
    return _sized(max(size.length for size in given), item, each)


_SCALAR, _WORD = _Size(), _sized(64)
_DOMAINS = _sized(32, _sized(32, _WORD, _WORD), _WORD)


def cost_of(root: CelNode) -> int:
    """Return the worst case, or some number above MOST_COST."""
    variables = {"device": _sized(4, _DOMAINS, _WORD), "device.driver": _WORD}
    variables |= {"device.attributes": _DOMAINS, "device.capacity": _DOMAINS}
    try:
        return _estimate(root, variables)[0]
    except OverflowError:
        return MOST_COST + 1


def _estimate(node: CelNode, variables: Mapping[str, _Size]) -> tuple[int, _Size]:
    match node.WhichOneof("kind"):
        case "literal":
            return _STEP, _sized(len(node.literal.text.encode() or node.literal.data))
        case "variable":
            return _STEP, variables.get(node.variable.name, _WORD)
        case "field":
            cost, owner = _estimate(node.field.owner, variables)
            return cost + _STEP, owner.item or _WORD
        case "call":
            call = node.call
            operands = [*([call.receiver] if call.HasField("receiver") else ()), *call.arguments]
            cost, sizes = _all(operands, variables)
            own, size = _call(call, sizes)
            return cost + own, size
        case "list":
            cost, sizes = _all(node.list.items, variables)
            return cost, _sized(len(sizes), item := _widest(sizes), item)
        case "map":
            key_cost, keys = _all([entry.key for entry in node.map.entries], variables)
            cost, values = _all([entry.value for entry in node.map.entries], variables)
            return key_cost + cost, _sized(len(keys), _widest(values), _widest(keys))
        case "loop":
            return _loop(node.loop, variables)
    return _STEP, _WORD


def _all(nodes: Iterable[CelNode], variables: Mapping[str, _Size]) -> tuple[int, list[_Size]]:
    each = [_estimate(node, variables) for node in nodes]
    return _STEP + sum(cost for cost, _ in each), [size for _, size in each]


def _loop(loop: CelLoop, variables: Mapping[str, _Size]) -> tuple[int, _Size]:
    cost, (over, total) = _all([loop.over, loop.start], variables)
    if over.length:
        inner = {**variables, loop.item: over.each or _WORD, loop.accumulator: total}
        each, (_, step) = _all([loop.condition, loop.step], inner)
        # A macro's step adds at most one item to its accumulator.
        total = _sized(over.length * step.length, step.item, step.each)
        cost += over.length * (each + total.length)
    last, result = _estimate(loop.result, {**variables, loop.accumulator: total})
    return cost + last, result


def _call(call: CelCall, sizes: Sequence[_Size]) -> tuple[int, _Size]:
    name, read = call.function, sum(size.weight for size in sizes)
    if name in _LOOKUPS:
        return sizes[1].weight, sizes[0].item or _WORD
    if name in _CHOICES:
        return 0, _widest(sizes) or _SCALAR
    if name in _IN_PYTHON:
        return _PYTHON_CALL + 10 * read, _WORD
    if name == "matches":
        return _pattern_size(call.arguments[-1], sizes[1]) * (50 + sizes[0].length), _SCALAR
    if name in ("@in", "size") and sizes[-1].each:
        return sizes[-1].length * sizes[0].weight if name == "@in" else 0, _SCALAR
    if name in _SEARCHES:
        read += sizes[0].length * sizes[1].length
    result = _SCALAR if name in _SCALAR_RESULTS else _result(name, sizes)
    return read + result.weight, result


def _result(name: str, sizes: Sequence[_Size]) -> _Size:
    widest = _widest(sizes) or _SCALAR
    match name:
        case "_+_":
            return _sized(sizes[0].length + sizes[1].length, widest.item, widest.each)
        case "split":
            return _sized(sizes[0].length + 1, sizes[0], sizes[0])
        case "replace":
            return _sized((sizes[0].length + 1) * (sizes[2].length + 1))
        case "join":
            return _sized(sizes[0].weight + sizes[0].length * sum(s.length for s in sizes[1:]))
        case "strings.quote":
            return _sized(4 * widest.length + 2)
    # No other function's result is larger than its operands, or than a number in words.
    return _sized(max(widest.length, _WORD.length), widest.item, widest.each)


def _pattern_size(node: CelNode, size: _Size) -> int:
    """Roughly the instructions of a regular expression. Counted repeats multiply them."""
    if not node.HasField("literal"):
        return size.length * _MOST_REPEATS
    pattern = node.literal.text
    repeats = [int(count) or 1 for count in _REPEAT.findall(pattern)]
    times = min(math.prod(repeats), _MOST_REPEATS) if "){" in pattern else 1
    # A class of Unicode characters takes many.
    each = 1000 if "\\p" in pattern.lower() else 1
    return len(pattern) * times * each + sum(repeats) * max(each, 10)
