"""Validates plain data against a pydantic model, and rewords pydantic's errors for users."""

from collections.abc import Sequence
from typing import TypeVar, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from hyperfed.errors import InvalidError
from hyperfed.jsontypes import Json
from hyperfed.manifests.validation.fields import Model
from hyperfed.manifests.validation.report import (
    PASSED_ON,
    Report,
    at,
    did_you_mean,
    show,
    unknown_key_hint,
    wrong_type,
)

M = TypeVar("M", bound=Model)

_HOPELESS = 10_000
_EXPECTED = {
    "string_type": "a string",
    "int_type": "a whole number",
    "bool_type": "a boolean",
    "list_type": "a list",
    "dict_type": "a mapping",
    "model_type": "a mapping",
}


def validate(model: type[M], data: Json, report: Report, *, evolving: bool = False) -> M | None:
    """Return the model, or None after reporting every fault.

    In the spec of an `evolving` kind an unknown field is a warning, since a member may know it.
    """
    try:
        return model.model_validate(data, by_name=False)
    except ValidationError as failure:
        report_faults(model, failure, report, evolving=evolving)
    return None


def report_faults(
    model: type[Model], failure: ValidationError, report: Report, *, evolving: bool = False
) -> None:
    if failure.error_count() > _HOPELESS:
        raise InvalidError(f"the object has {failure.error_count():,} faulty fields") from None
    for detail in failure.errors(include_url=False):
        path = ""
        for step in detail["loc"]:
            path = path if step == "[key]" else at(path, step)
        if detail["type"] != "extra_forbidden":
            report.malformed(path, *_reword(detail))
        elif not (evolving and detail["loc"][0] == "spec"):
            report.error(path, "is not a known field", _unknown_hint(model, detail["loc"]))
        elif not report.full_of_warnings:
            report.warn(path, PASSED_ON, _unknown_hint(model, detail["loc"]))


def _reword(detail: ErrorDetails) -> tuple[str, str]:
    value, context = detail["input"], detail.get("ctx", {})
    match detail["type"]:
        case kind if kind in _EXPECTED:
            return wrong_type(_EXPECTED[kind], value)
        case "missing":
            return "is required", ""
        case "value_error":
            return str(context["error"]), ""
        case "greater_than_equal":
            return f"must be at least {context['ge']:,}, not {value:,}", ""
        case "less_than_equal":
            return f"must be at most {context['le']:,}, not {value:,}", ""
        case "too_short" | "string_too_short":
            return "must not be empty", ""
        case "literal_error" if isinstance(value, str):
            choices = context["expected"].split("'")[1::2]
            return f"must be {context['expected']}, not {show(value)}", did_you_mean(value, choices)
    return detail["msg"].replace("Input should", "must").replace("String should", "must"), ""


def _model_in(annotation: object) -> type[Model] | None:
    if isinstance(annotation, type) and issubclass(annotation, Model):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)


def _fields(model: type[Model] | None) -> dict[str, type[Model] | None]:
    fields = model.model_fields if model else {}
    return {field.alias or name: _model_in(field.annotation) for name, field in fields.items()}


def _unknown_hint(model: type[Model], location: Sequence[str | int]) -> str:
    here = _fields(model)
    above: set[str] = set()
    for step in location[:-1]:
        # Any other step is a list's index, or a key of the user's such as Worker.
        if isinstance(step, str) and step in here:
            above.update(here)
            here = _fields(here.get(step))
    below = {name: _fields(inner) for name, inner in here.items()}
    return unknown_key_hint(str(location[-1]), here, above, below)
