"""Defines the base class of the typed models, and the field types that they share."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from hyperfed.errors import InvalidError
from hyperfed.jsontypes import Json
from hyperfed.manifests.validation import names
from hyperfed.manifests.validation.report import Report


class Model(BaseModel):
    """Attributes are in snake_case, and manifests in camelCase."""

    model_config = ConfigDict(
        strict=True,
        extra="forbid",
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        hide_input_in_errors=True,
        defer_build=True,
    )

    if not TYPE_CHECKING:  # Type checkers are to see the fields as the parameters.

        def __init__(self, /, **fields):
            try:
                super().__init__(**fields)
            except ValidationError as failure:
                from hyperfed.manifests.validation.structure import report_faults

                report_faults(type(self), failure, report := Report())
                raise InvalidError(report.errors) from None

        # Or pydantic would validate nested models through it, and stop at the first bad one.
        __init__.__pydantic_base_init__ = True


def _raising(check: Callable[[Any], str]) -> Callable[[Any], Any]:
    def run(value: Any) -> Any:
        if fault := check(value):
            raise ValueError(fault)
        return value

    return run


def obeys(check: Callable[[str], str]) -> AfterValidator:
    return AfterValidator(_raising(check))


def blank_or(check: Callable[[str], str]) -> AfterValidator:
    """Like `obeys`, for a field in which Go takes an empty string as unset."""
    return obeys(lambda text: text and check(text))


INT32_MAX = 2**31 - 1

Int32 = Annotated[int, Field(ge=-INT32_MAX - 1, le=INT32_MAX)]
Count = Annotated[int, Field(ge=0, le=INT32_MAX)]
Positive = Annotated[int, Field(ge=1, le=INT32_MAX)]
Text = Annotated[str, Field(min_length=1)]
DnsLabel = Annotated[str, obeys(names.dns_label)]
DnsSubdomain = Annotated[str, obeys(names.dns_subdomain)]
Reference = Annotated[str, blank_or(names.dns_subdomain)]
LabelKey = Annotated[str, obeys(names.label_key)]
LabelValue = Annotated[str, obeys(names.label_value)]
Labels = dict[LabelKey, LabelValue]
Annotations = dict[Annotated[str, obeys(names.annotation_key)], str]
Quantity = Annotated[str | int | float, BeforeValidator(_raising(names.quantity))]
NodeResources = dict[Annotated[str, obeys(names.node_resource)], Quantity]


class Metadata(Model):
    name: str | None = None
    generate_name: str | None = None
    namespace: DnsLabel | None = None
    labels: Labels | None = None
    annotations: Annotations | None = None
    resource_version: str | None = None


class Manifest(Model):
    """A whole object. Building one checks its fields; `load` and `check` add the other rules."""

    api_version: str
    kind: str
    metadata: Metadata

    def to_dict(self) -> Json:
        return self.model_dump(exclude_none=True)
