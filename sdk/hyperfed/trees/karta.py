"""Models the fields of a Karta definition. The older ResourceInterface has the same ones."""

from typing import Annotated, Any

from pydantic import Field

from hyperfed.manifests.validation.fields import Model, Text

Expression = Annotated[str, Field(min_length=1, max_length=4096)]


class GroupVersionKind(Model):
    group: str = ""
    version: Text
    kind: Text


class FragmentedPodSpec(Model):
    scheduler_name_path: Expression | None = None
    labels_path: Expression | None = None
    annotations_path: Expression | None = None
    resources_path: Expression | None = None
    resource_claims_path: Expression | None = None
    pod_affinity_path: Expression | None = None
    node_affinity_path: Expression | None = None
    containers_path: Expression | None = None
    container_path: Expression | None = None
    priority_class_name_path: Expression | None = None
    image_path: Expression | None = None


class SpecDefinition(Model):
    pod_template_spec_path: Expression | None = None
    pod_spec_path: Expression | None = None
    metadata_path: Expression | None = None
    fragmented_pod_spec_definition: FragmentedPodSpec | None = None


class ScaleDefinition(Model):
    replicas_path: Expression | None = None
    min_replicas_path: Expression | None = None
    max_replicas_path: Expression | None = None


class KeySelector(Model):
    key_path: Expression


class TypeSelector(KeySelector):
    value: str | None = None


class InstanceSelector(Model):
    id_path: Expression


class PodSelector(Model):
    component_type_selector: TypeSelector | None = None
    component_instance_selector: InstanceSelector | None = None
    replica_selector: KeySelector | None = None


class PhaseDefinition(Model):
    path: Expression


class ConditionsDefinition(PhaseDefinition):
    type_field_name: str | None = None
    status_field_name: str | None = None
    reason_field_name: str | None = None
    message_field_name: str | None = None


class ExpectedCondition(Model):
    type: Text
    status: str | None = None
    reason: str | None = None


class ExpectedResult(Model):
    expression: Expression
    expected_result: str


class Matcher(Model):
    by_phase: str | None = None
    by_conditions: list[ExpectedCondition] | None = None
    by_expression: ExpectedResult | None = None


class StatusMappings(Model):
    initializing: list[Matcher] | None = None
    running: list[Matcher] | None = None
    completed: list[Matcher] | None = None
    failed: list[Matcher] | None = None
    degraded: list[Matcher] | None = None
    suspending: list[Matcher] | None = None
    suspended: list[Matcher] | None = None
    resuming: list[Matcher] | None = None


class StatusDefinition(Model):
    phase_definition: PhaseDefinition | None = None
    conditions_definition: ConditionsDefinition | None = None
    status_mappings: StatusMappings | None = None


class Action(Model):
    path: Expression
    value: Any = None


class SuspendDefinition(Model):
    suspend_actions: list[Action] | None = None
    resume_actions: list[Action] | None = None


class ComponentDefinition(Model):
    name: Text
    kind: GroupVersionKind | None = None
    owner_ref: str | None = None
    spec_definition: SpecDefinition | None = None
    scale_definition: ScaleDefinition | None = None
    instance_id_path: Expression | None = None
    pod_selector: PodSelector | None = None
    status_definition: StatusDefinition | None = None
    suspend_definition: SuspendDefinition | None = None


class Structure(Model):
    root_component: ComponentDefinition
    child_components: Annotated[list[ComponentDefinition], Field(max_length=100)] | None = None
    additional_child_kinds: list[GroupVersionKind] | None = None


class GangMember(Model):
    component_name: Text
    group_by_key_paths: list[Expression] | None = None
    filters: list[Expression] | None = None


class Gang(Model):
    name: Text
    members: list[GangMember] | None = None


class GangScheduling(Model):
    pod_groups: list[Gang] | None = None


class Instructions(Model):
    gang_scheduling: GangScheduling | None = None


class DefinitionSpec(Model):
    structure_definition: Structure
    optimization_instructions: Instructions | None = None


class Body(Model):
    spec: DefinitionSpec
