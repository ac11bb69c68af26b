"""Compiles a device selector, and evaluates it for a device as kube-scheduler does."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from google.protobuf.any_pb2 import Any as Packed
from google.protobuf.message import DecodeError

from hyperfed.dra.cel import functions
from hyperfed.dra.cel.cost import MOST_COST, cost_of
from hyperfed.jsontypes import Json
from hyperfed.shortening import shortened
from hyperfed.v1.cel_pb2 import CelNode, CelProgram

if TYPE_CHECKING:
    from cel_expr_python import cel

LONGEST_SELECTOR = 10 << 10

Outcome = bool | str
"""Whether a device passes a selector, or else the error."""

_OUTCOMES_KEPT = 256
_MAPS = ("device.attributes", "device.capacity")
_FIELDS = ("driver", "attributes", "capacity", "allowMultipleAllocations")
_FAULT = re.compile(r"<input>:(\d+):(\d+): (.*)")
_STATUS = re.compile(r"^[A-Z_]+: | \[[A-Z_]+\]$| \(in container ''\)|hyperfed\.v1\.")
_UNDECLARED = re.compile(r"undeclared reference to '([\w.]+)'")
_ONLY_IN_KUBERNETES = re.compile(
    r"\b(?:sets\.\w+|lists\.range|format\.\w+|find(?:All)?|isSorted|sum|min|max|slice|flatten|sort"
    r"|sortBy|distinct|reverse|includes|url|isURL|ip|isIP|cidr|isCIDR|transform\w+|existsOne)\("
    r"|\.(?:all|exists|exists_one)\(\s*\w+\s*,\s*\w+\s*,"
)
_OVERLOADS_OF_KUBERNETES = re.compile(
    r"'_[<>]=?_' applied to '\((u?int|double), (u?int|double)\)'|ndexOf' applied to 'list"
)


class SelectorError(ValueError):
    """Kubernetes would refuse the expression, or it costs too much."""


class UnsupportedError(SelectorError):
    """Kubernetes may accept the expression, but our library can't run it."""


@dataclass(frozen=True, slots=True, eq=False)
class Selector:
    cost: int
    words: frozenset[str]
    """Its field names and strings. The attributes that it names are among them."""
    computes_names: bool
    """It may read attributes that aren't among its words."""
    _program: "cel.Expression"
    _outcomes: dict[Hashable, Outcome] = field(default_factory=dict)
    """By the values that it reads, in which most devices agree."""

    def reads(self, name: str) -> bool:
        """Whether the result can depend on an attribute, given with or without its domain."""
        return self.computes_names or name.rpartition("/")[2] in self.words

    def evaluate(self, device: Json) -> Outcome:
        """`device` has `driver`, and `attributes` and `capacity` by their qualified names."""
        values = (*device["attributes"].items(), *device["capacity"].items())
        read = tuple([(name, repr(value)) if self.reads(name) else name for name, value in values])
        key = device["driver"], device.get("shareable"), read
        if (outcome := self._outcomes.get(key)) is None:
            if len(self._outcomes) > _OUTCOMES_KEPT:
                self._outcomes.clear()
            outcome = self._outcomes[key] = self._run(device)
        return outcome

    def _run(self, device: Json) -> Outcome:
        try:
            result = self._program.eval(data=self._variables(device))
        except (RuntimeError, ValueError) as error:
            return _cleaned(str(error))
        match result.type().name():
            case "BOOL":
                return bool(result.value())
            case "ERROR":
                return _cleaned(result.value())
        return "its result is not true or false"

    def _variables(self, device: Json) -> Json:
        attributes = {name: _value(value) for name, value in device["attributes"].items()}
        capacity = {name: functions.quantity(text) for name, text in device["capacity"].items()}
        values = (device["driver"], attributes, capacity, bool(device.get("shareable")))
        fields: Json = dict(zip(_FIELDS, values, strict=True))
        variables = {}
        for name in ("attributes", "capacity"):
            variables[f"present.device.{name}"] = present = _by_domain(fields[name])
            # In Kubernetes an unknown domain is an empty map, though `in` doesn't find it.
            fields[name] = {word: {} for word in self.words} | present
        return variables | {f"device.{k}": v for k, v in fields.items()} | {"device": fields}


def _value(value: object) -> object:
    return functions.semver(value["version"]) if isinstance(value, dict) else value


def _by_domain(values: Mapping[str, object]) -> Json:
    domains: defaultdict[str, Json] = defaultdict(dict)
    for qualified, value in values.items():
        domain, _, name = qualified.partition("/")
        domains[domain][name] = value
    return dict(domains)


def _cleaned(message: str) -> str:
    return shortened(_STATUS.sub("", message.partition("\n")[0]), 200)


def compile_selector(expression: str) -> Selector:
    """Raises SelectorError."""
    if isinstance(result := _compiled(expression), Selector):
        return result
    raise type(result)(*result.args)


@lru_cache(maxsize=512)
def _compiled(expression: str) -> Selector | SelectorError:
    try:
        return _compile(expression)
    except SelectorError as error:
        return type(error)(*error.args)


def _compile(expression: str) -> Selector:
    if len(expression.encode()) > LONGEST_SELECTOR:
        raise SelectorError(f"is longer than {LONGEST_SELECTOR:,} bytes")
    try:
        checked = _environment(checks=True).compile(expression)
        packed = Packed.FromString(checked.serialize())
        program = CelProgram.FromString(packed.value)
    except DecodeError:
        raise UnsupportedError("is nested too deeply") from None
    except RuntimeError as error:
        raise _fault(expression, str(error)) from None
    if (returned := checked.return_type().name()) not in ("BOOL", "DYN"):
        raise SelectorError(f"must give true or false, not a {_cleaned(returned).lower()}")
    nodes = list(_walk(program.root))
    _check_nodes(nodes)
    # Through a macro's own accumulator, each step could double a list.
    if "__result__" in expression or (cost := cost_of(program.root)) > MOST_COST:
        raise SelectorError(f"could cost more than the {MOST_COST:,} units that are allowed")
    words = {word for node in nodes for word in (node.field.name, node.literal.text) if word}
    keys = (n.call.arguments[1] for n in nodes if n.call.function in ("_[_]", "_[?_]"))
    computes_names = not all(key.HasField("literal") for key in keys)
    _list_only_present_domains(program, nodes)
    packed.value = program.SerializeToString()
    runnable = _environment(checks=False).deserialize(packed.SerializeToString())
    return Selector(cost, frozenset(words), computes_names, runnable)


def _fault(expression: str, message: str) -> SelectorError:
    if not (found := _FAULT.search(message)):
        deep = "recursion limit" in message
        return (
            UnsupportedError("is nested too deeply") if deep else SelectorError(_cleaned(message))
        )
    line, column, cause = found[1], found[2], _cleaned(found[3])
    undeclared = _UNDECLARED.search(cause)
    if undeclared and undeclared[1].startswith("device."):
        cause = _no_field(undeclared[1].split(".")[1])
    elif undeclared and (known := _ONLY_IN_KUBERNETES.search(expression)):
        return UnsupportedError(f"uses {known[0].strip('.').partition('(')[0]}()")
    elif _OVERLOADS_OF_KUBERNETES.search(cause):
        return UnsupportedError(f"has {cause.removeprefix('found no matching overload for ')}")
    elif "Quantity" in cause or "Semver" in cause:
        cause += "; compare as in a.isGreaterThan(quantity('40Gi')) or a.compareTo(semver('9.0.0'))"
    return SelectorError(f"doesn't compile at line {line}, column {column}: {cause}")


def _no_field(name: str) -> str:
    return f"a device has no field {name[:64]}, only driver, attributes and capacity"


def _check_nodes(nodes: list[CelNode]) -> None:
    for node in nodes:
        if node.field.owner.variable.name == "device" and node.field.name not in _FIELDS:
            raise SelectorError(f"doesn't compile: {_no_field(node.field.name)}")
        if node.call.function == "format":
            raise UnsupportedError("uses format()")  # Its precision can ask for any length.


def _list_only_present_domains(program: CelProgram, nodes: list[CelNode]) -> None:
    """Makes `in`, `size` and loops read the maps that lack the empty domains."""
    for node in nodes:
        call, listed = node.call, node.loop.over
        if call.function in ("@in", "size"):
            listed = call.arguments[-1] if call.arguments else call.receiver
        if listed.variable.name in _MAPS:
            listed.variable.name = f"present.{listed.variable.name}"
            program.references.pop(listed.id, None)


def _walk(message: Any) -> Iterator[CelNode]:
    if isinstance(message, CelNode):
        yield message
    for descriptor, value in message.ListFields():
        if descriptor.message_type:
            for inner in value if descriptor.is_repeated else [value]:
                yield from _walk(inner)


@cache
def _environment(*, checks: bool) -> "cel.Env":
    """The library can't choose between two message types as it runs, only as it checks types."""
    from cel_expr_python import cel  # It takes 20 MB, which few agents and clients need.
    from cel_expr_python.ext import ext_bindings, ext_optional, ext_strings

    def declared(function: functions.Function) -> cel.FunctionDecl:
        signatures = function.signatures
        if not checks and (functions.SEMVER, functions.SEMVER) in signatures:
            signatures = signatures[:1]
        overloads = [
            cel.Overload(
                f"{function.name}_{position}",
                cel.Type(function.returns),
                [cel.Type(name) for name in signature],
                function.is_method,
                function.run,
            )
            for position, signature in enumerate(signatures)
        ]
        return cel.FunctionDecl(function.name, overloads)

    text = cel.Type.STRING
    variables = {"device": cel.Type.Map(text, cel.Type.DYN), "device.driver": text}
    for name, value in zip(_MAPS, (cel.Type.DYN, cel.Type(functions.QUANTITY)), strict=True):
        for alias in (name,) if checks else (name, f"present.{name}"):
            variables[alias] = cel.Type.Map(text, cel.Type.Map(text, value))
    extensions = [ext_bindings.ExtBindings(), ext_optional.ExtOptional(), ext_strings.ExtStrings(2)]
    return cel.NewEnv(
        variables=variables,
        extensions=extensions,
        functions=[declared(function) for function in functions.FUNCTIONS],
    )
