"""Checks a TrainJob against its runtime, as Trainer's webhook does."""

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.trainer.patching import job_patches
from hyperfed_sandbox.standin.trainer.runtimes import runtime_key

_FILLED_IN = ("node", "dataset-initializer", "model-initializer")
_TORCH_VARIABLES = {
    f"PET_{name}"
    for name in ("NNODES", "NPROC_PER_NODE", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT")
}


def _containers(template: Json) -> list[Json]:
    pod = template.get("spec", {}).get("template", {}).get("spec", {})
    return [*pod.get("initContainers", ()), *pod.get("containers", ())]


def check_trainjob(old: Json | None, new: Json, runtime: Json | None) -> list[str]:
    spec = new["spec"]
    if runtime is None:
        kind, (_, name) = runtime_key(new)
        return [f'spec.runtimeRef: {kind} "{name}" must be created before the TrainJob is created']
    jobs = runtime["spec"]["template"]["spec"]["replicatedJobs"]
    names = {job["name"]: [each["name"] for each in _containers(job["template"])] for job in jobs}
    faults = [
        f"spec.runtimeRef: the runtime has no job and container {source}-initializer"
        for source in spec.get("initializer", ())
        if f"{source}-initializer" not in names.get(f"{source}-initializer", ())
    ]
    for job, patch in job_patches(spec):
        if job not in names:
            faults.append(f"a patch names the job {job}, which the runtime lacks")
        for container in _containers(patch):
            if container["name"] not in names.get(job, ()):
                faults.append(f"a patch names the container {container['name']}, which {job} lacks")
            elif container.get("env") and container["name"] in _FILLED_IN:
                faults.append(f"a patch can't set variables in the container {container['name']}")
    targets = [t["name"] for each in spec.get("podSpecOverrides", ()) for t in each["targetJobs"]]
    if len(targets) > len(set(targets)):
        faults.append("spec.podSpecOverrides: a job is named twice")
    variables = {variable["name"] for variable in spec.get("trainer", {}).get("env", ())}
    if "torch" in runtime["spec"].get("mlPolicy", ()) and (taken := variables & _TORCH_VARIABLES):
        faults.append(f"spec.trainer.env: {', '.join(sorted(taken))} are set by Trainer")
    running = old and not (old["spec"].get("suspend") or spec.get("suspend"))
    if old and running and list(job_patches(old["spec"])) != list(job_patches(spec)):
        faults.append("patches can change only while the TrainJob is suspended")
    return faults
