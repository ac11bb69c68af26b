"""Collects the faults and warnings of one object, and words their messages."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from difflib import get_close_matches
from itertools import islice

from hyperfed.errors import InvalidError, Problem
from hyperfed.manifests.parsing.limits import MAX_PROBLEMS

_SHOWN = 100
_COMPARED = 100
_TYPE_WORDS = (
    (bool, "a boolean"),
    (int, "a number"),
    (float, "a decimal number"),
    (str, "a string"),
    (list, "a list"),
    (dict, "a mapping"),
    (type(None), "null"),
)
PASSED_ON = "is not a field that hyperfed knows; only a member that knows it will take the job"
TOO_MANY = Problem(f"stopped after {MAX_PROBLEMS} faults")


class Report:
    """Collects every fault of one object, so that the user sees them all at once.

    A path is `sound` if no value at, above or below it is missing or has the wrong type. A rule
    asks that before it reads a value.
    """

    def __init__(self, *, for_tree: bool = False) -> None:
        self.for_tree = for_tree
        self.errors: list[Problem] = []
        self.warnings: list[Problem] = []
        self.unless_stored: list[Problem] = []
        """Those of `errors` that are only warnings for a spec which the hub has already."""
        self._malformed: list[str] = []

    def error(self, path: str, message: str, hint: str = "") -> None:
        """Record a fault. One too many raises, which bounds the work on hopeless input."""
        if len(self.errors) == MAX_PROBLEMS:
            raise InvalidError([*self.errors, TOO_MANY])
        self.errors.append(Problem(message, path, hint))

    def error_unless_stored(self, path: str, message: str, hint: str = "") -> None:
        """Record a fault that an earlier version let pass, so that stored objects may have it."""
        self.error(path, message, hint)
        self.unless_stored.append(self.errors[-1])

    def unrunnable(self, path: str, message: str) -> None:
        """Record what a cluster would refuse, though a tree can count it."""
        if self.for_tree:
            self.warn(path, message, "`apply` refuses this, as Kubernetes does")
        else:
            self.error(path, message)

    def malformed(self, path: str, message: str, hint: str = "") -> None:
        """Record a value that is missing or of the wrong form, so that no rule may read it."""
        self.distrust(path)
        self.error(path, message, hint)

    def distrust(self, path: str) -> None:
        """Mark a value as malformed, when its fault is recorded under another path."""
        self._malformed.append(path)

    def sound(self, path: str) -> bool:
        """Whether everything at and below `path` has the form that its schema promises."""
        return not self._malformed or not any(
            _within(bad, path) or _within(path, bad) for bad in self._malformed
        )

    def warn(self, path: str, message: str, hint: str = "") -> None:
        if not self.full_of_warnings:
            self.warnings.append(Problem(message, path, hint))
        elif len(self.warnings) == MAX_PROBLEMS:
            self.warnings.append(Problem("further warnings are left out"))

    @property
    def full_of_warnings(self) -> bool:
        return len(self.warnings) >= MAX_PROBLEMS

    def expect(self, path: str, fault: str) -> None:
        """Record the result of a check that returns what is wrong, or ""."""
        if fault:
            self.error(path, fault)

    def one_of(self, path: str, value: str | None, choices: Collection[str]) -> None:
        """Refuse a value that isn't among the choices. An empty string means the default."""
        if value and value not in choices:
            self.error(path, not_among(value, choices), did_you_mean(value, choices))

    def among(self, path: str, name: str, known: Collection[str], what: str) -> bool:
        """Refuse a reference to something that isn't there."""
        if name not in known:
            self.error(path, f"there is no {what} {show(name)}", did_you_mean(name, known))
        return name in known

    def unique(self, values: Iterable[tuple[str, Hashable]]) -> None:
        """Refuse every value that an earlier path has too."""
        first: dict[Hashable, str] = {}
        for path, value in values:
            if first.setdefault(value, path) != path:
                self.error(path, f"{show(value)} is used twice", f"first at {first[value]}")


def _within(path: str, outer: str) -> bool:
    return path.startswith(outer) and path[len(outer) : len(outer) + 1] in ("", ".", "[")


def at(path: str, key: str | int) -> str:
    """Extend a path as Kubernetes writes it: `tasks[0].name`, `limits[nvidia.com/gpu]`."""
    if isinstance(key, int):
        return f"{path}[{key}]"
    if key.isidentifier() and len(key) <= _SHOWN:
        return f"{path}.{key}" if path else key
    return f"{path}[{key if key.isprintable() and len(key) <= _SHOWN else show(key)}]"


def show(value: object) -> str:
    """Quote a value, short enough for a message and safe for a terminal."""
    if isinstance(value, str) and len(value) > _SHOWN:
        value = value[:_SHOWN] + "..."
    return repr(value)


def not_among(value: str, choices: Iterable[str]) -> str:
    return f"{show(value)} is not one of {', '.join(choices)}"


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    by_lower = {choice.lower(): choice for choice in islice(choices, _COMPARED)}
    matches = get_close_matches(word[:_SHOWN].lower(), by_lower, n=1, cutoff=0.7)
    return f"did you mean {by_lower[matches[0]]}?" if matches else ""


def unknown_key_hint(
    key: str, here: Collection[str], above: Collection[str], below: Mapping[str, Collection[str]]
) -> str:
    """Guess the slip from the fields of this level, of outer levels and of each inner one."""
    if key.lower().replace("_", "") not in map(str.lower, here):
        for parent, fields in below.items():
            if key in fields:
                return f"it is a field of {parent}; is this indented too little?"
        if key in above:
            return "it is a field of an outer level; is this indented too much?"
    return did_you_mean(key, here)


def wrong_type(expected: str, value: object) -> tuple[str, str]:
    """Return a message and a hint. Neither shows the value, which may be a secret."""
    found = next((word for kind, word in _TYPE_WORDS if isinstance(value, kind)), "this")
    hint = ""
    if expected == "a string" and isinstance(value, bool):
        hint = "put it in quotes: YAML reads y, n, yes, no, on and off as booleans too"
    elif expected == "a string" and isinstance(value, int | float | dict):
        hint = "put it in quotes"
    elif expected in ("a whole number", "a boolean") and isinstance(value, str):
        hint = "write it without quotes"
    elif expected == "a list" and value is not None:
        hint = "start each item with a dash"
    elif expected == "a mapping" and isinstance(value, list):
        hint = "is there a dash too many?"
    elif expected == "a mapping" and isinstance(value, str):
        hint = "write key: value, with a space after the colon"
    return f"must be {expected}, not {found}", hint
