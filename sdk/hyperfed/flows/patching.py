"""Merges a step's patch into the spec of its template.

Whatever the tables below don't name is replaced whole.
"""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

from hyperfed.jsontypes import Json
from hyperfed.manifests.validation.report import Report, at, did_you_mean, show
from hyperfed.manifests.validation.workloads import task_name
from hyperfed.quantity import is_extended

DIRECTIVE = "$patch"
"""With the value `delete`, it removes the list entry that it stands in."""

Rules: TypeAlias = "dict[str, Rules | Keyed]"


@dataclass(frozen=True, slots=True)
class Keyed:
    """The rule for a list that is merged by key. Entries that match none are appended."""

    what: str
    keys: tuple[tuple[str, ...], ...]
    """Sets of fields by which two entries match, in order of precedence."""
    inner: "Rules | None" = None
    """How a pair is merged. Without it the patch's entry replaces the other, except its keys."""

    @property
    def fields(self) -> list[str]:
        """The fields that identify an entry on their own."""
        return [key[0] for key in self.keys if len(key) == 1]


_NAME = (("name",),)
_RESOURCES: Rules = {"requests": {}, "limits": {}}
_CONTAINER: Rules = {
    "env": Keyed("variable", _NAME),
    "volumeMounts": Keyed("mount", (("mountPath",), ("name",))),
    "ports": Keyed("port", (("containerPort", "protocol"), ("containerPort",)), {}),
    "resources": _RESOURCES,
}
_POD: Rules = {
    "containers": Keyed("container", _NAME, _CONTAINER),
    "initContainers": Keyed("container", _NAME, _CONTAINER),
    "volumes": Keyed("volume", _NAME),
    "nodeSelector": {},
    "tolerations": Keyed("toleration", (("key", "effect"), ("key",))),
    "hostAliases": Keyed("alias", (("ip",),)),
}
_TASK: Rules = {"template": {"metadata": {"labels": {}, "annotations": {}}, "spec": _POD}}
TASKS = Keyed("task", _NAME, _TASK)
JOB: Rules = {"tasks": TASKS, "plugins": {}, "volumes": Keyed("volume", (("mountPath",),))}


@dataclass
class Merger:
    """Merges a patch. It changes neither input, though the result shares their parts."""

    report: Report
    origins: dict[str, str] = field(default_factory=dict)
    """Maps each path in the result to the path in the patch that wrote it."""

    def merge(self, base: Json, patch: Json, rules: Rules, into: str, path: str) -> Json:
        result = dict(base)
        self.origins[into] = path
        for key, value in patch.items():
            rule, target, where = rules.get(key), at(into, key), at(path, key)
            self.origins[target] = where
            if isinstance(rule, Keyed):
                result[key] = self._entries(base.get(key, []), value, rule, target, where)
            elif rule is not None:
                result[key] = self.merge(base.get(key, {}), value, rule, target, where)
            else:
                result[key] = value
        if rules is _RESOURCES:
            _match_accelerators(result, patch)
        return result

    def _entries(
        self, base: list[Json], patch: list[Json], rule: Keyed, into: str, path: str
    ) -> list[Json]:
        pairs = self._pair_tasks(base, patch, path) if rule is TASKS else _pair(base, patch, rule)
        patched = {position: index for index, position in pairs.items()}
        plan = [(entry, patched.get(position)) for position, entry in enumerate(base)]
        plan += [({}, index) for index in range(len(patch)) if index not in pairs]
        result: list[Json] = []
        for old, index in plan:
            if index is None:
                result.append(old)
                continue
            new, target, where = patch[index], at(into, len(result)), at(path, index)
            if DIRECTIVE in new:
                if not old:
                    self.report.error(where, f"the template has no such {rule.what} to delete")
            elif rule.inner is None:
                self.origins[target] = where
                result.append({key: old[key] for key in rule.fields if key in old} | new)
            else:
                if not old:
                    self._check_new(new, base, rule, where)
                result.append(self.merge(old, new, rule.inner, target, where))
        return result

    def _pair_tasks(self, base: list[Json], patch: list[Json], path: str) -> dict[int, int]:
        names = [{"name": task_name(task, index)} for index, task in enumerate(base)]
        if len(patch) != 1 or patch[0].get("name"):
            return _pair(names, patch, TASKS)
        if len(base) > 1:
            hint = f"they are {', '.join(task['name'] for task in names[:10])}"
            self.report.error(f"{path}[0].name", "is required among several tasks", hint)
        return {0: 0}

    def _check_new(self, new: Json, base: list[Json], rule: Keyed, path: str) -> None:
        """Refuse an incomplete new entry: it was probably meant to match one in the template."""
        if rule is TASKS:
            whole = "containers" in new.get("template", {}).get("spec", {})
        else:
            whole = rule.inner is not _CONTAINER or "image" in new
        if not whole:
            names = [entry["name"] for entry in base if "name" in entry]
            needs = "containers" if rule is TASKS else "an image"
            hint = did_you_mean(new["name"], names) or f"a new one needs {needs}"
            message = f"the template has no {rule.what} {show(new['name'])}"
            self.report.error(f"{path}.name", message, hint)


def _pair(base: list[Json], patch: list[Json], rule: Keyed) -> dict[int, int]:
    """Map positions in the patch to positions in the template. No entry is matched twice."""
    pairs: dict[int, int] = {}
    for key in rule.keys:
        taken = set(pairs.values())
        free: dict[tuple[Any, ...], list[int]] = {}
        for position in reversed(range(len(base))):
            if position not in taken:
                free.setdefault(tuple(map(base[position].get, key)), []).append(position)
        for index, entry in enumerate(patch):
            if index not in pairs and (found := free.get(tuple(map(entry.get, key)))):
                pairs[index] = found.pop()
    return pairs


def _match_accelerators(resources: Json, patch: Json) -> None:
    """An accelerator's request and limit must be equal, so a patch of one moves the other."""
    for side, other in (("requests", "limits"), ("limits", "requests")):
        for name, amount in patch.get(side, {}).items():
            alone = name not in patch.get(other, {})
            if alone and is_extended(name) and name in resources.get(other, {}):
                resources[other] = resources[other] | {name: amount}
