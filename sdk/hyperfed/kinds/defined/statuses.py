"""Maps a status to Karta's status names, from a phase or by a definition's `statusDefinition`."""

import json
from collections.abc import Iterator, Mapping
from operator import itemgetter

from hyperfed.jsontypes import Json
from hyperfed.kinds.parts import value_at
from hyperfed.kinds.phases import State
from hyperfed.queries import Answer, evaluate

ORDER = (
    "resuming",
    "suspending",
    "suspended",
    "running",
    "failed",
    "completed",
    "initializing",
    "degraded",
)
UNDEFINED = "Undefined"
_WORDS = {
    "Running": "Running",
    "Completing": "Running",
    "Completed": "Completed",
    **dict.fromkeys(("Suspended", "Aborting", "Aborted"), "Suspended"),
    "Skipped": UNDEFINED,
    "Unknown": UNDEFINED,
    **dict.fromkeys(("Failed", "Terminating", "Terminated"), "Failed"),
}


def word_for(phase: str) -> str:
    return _WORDS.get(phase, "Initializing")


def expressions_of(rules: Json) -> Iterator[tuple[str, str]]:
    """Yield each jq expression, with its path in the `statusDefinition`."""
    for field in ("phaseDefinition", "conditionsDefinition"):
        if field in rules:
            yield f"{field}.path", rules[field]["path"]
    for status, matchers in rules.get("statusMappings", {}).items():
        for index, matcher in enumerate(matchers):
            if "byExpression" in matcher:
                path = f"statusMappings.{status}[{index}].byExpression.expression"
                yield path, matcher["byExpression"]["expression"]


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _conditions(rules: Json, answers: Mapping[str, Answer]) -> dict[str, dict[str, str]]:
    if not (form := rules.get("conditionsDefinition")):
        return {}
    found = {}
    for value in answers[form["path"]].values:
        for item in value if isinstance(value, list) else [value]:
            fields = {
                name: value_at(item, (form.get(f"{name}FieldName") or name,))
                for name in ("type", "status", "reason", "message")
            }
            texts = {name: as_text(given) for name, given in fields.items() if given is not None}
            found[texts.get("type", "")] = texts
    return found


def _matches(rules: Json, obj: Json, wait: bool = True) -> dict[str, Mapping[str, str]]:
    """Return the statuses that match, each with the first condition that its matcher names."""
    answers = evaluate((expression for _, expression in expressions_of(rules)), obj, wait=wait)
    conditions = _conditions(rules, answers)
    phase = answers[rules["phaseDefinition"]["path"]].first if "phaseDefinition" in rules else None

    def holds(matcher: Json) -> bool:
        if matcher.get("byPhase") and matcher["byPhase"] != as_text(phase):
            return False
        if test := matcher.get("byExpression"):
            answer = answers[test["expression"]]
            if not answer.values or as_text(answer.first) != test["expectedResult"]:
                return False
        return all(
            conditions.get(wanted["type"], {}).get(field) == value
            for wanted in matcher.get("byConditions", ())
            for field, value in wanted.items()
            if value
        )

    found: dict[str, Mapping[str, str]] = {}
    for status in ORDER:
        for matcher in filter(holds, rules.get("statusMappings", {}).get(status, ())):
            named = [conditions[wanted["type"]] for wanted in matcher.get("byConditions", ())]
            found.setdefault(status.title(), named[0] if named else {})
    return found


def statuses_by(rules: Json, obj: Json) -> tuple[str, ...]:
    return tuple(_matches(rules, obj)) or (UNDEFINED,)


def _among(matcher: Json, others: list[Json] | None) -> bool:
    def unordered(item: Json) -> Json:
        return item | {"byConditions": sorted(item.get("byConditions", ()), key=itemgetter("type"))}

    return unordered(matcher) in map(unordered, others or ())


def state_by(rules: Json, obj: Json, *, wait: bool = True) -> State:
    # Some definitions give one matcher for both. A job that is starting must not be ended.
    mappings = rules.get("statusMappings", {})
    failed = [m for m in mappings.get("failed", ()) if not _among(m, mappings.get("initializing"))]
    rules = rules | {"statusMappings": mappings | {"failed": failed}}
    # Before its operator has seen it, a matcher such as "no replica is ready" means nothing.
    found = _matches(rules, obj, wait) if obj.get("status") else {}
    phases = {
        # A kind that can't complete is a service, whose operator goes on after a failure.
        "Failed": "Failed" if mappings.get("completed") else "Restarting",
        "Completed": "Completed",
        "Suspending": "Suspended",
        "Suspended": "Suspended",
        "Running": "Running",
        "Degraded": "Running",
    }
    for word, phase in phases.items():
        if (condition := found.get(word)) is not None:
            return State(phase, condition.get("reason", ""), condition.get("message", ""))
    return State()
