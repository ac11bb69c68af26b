"""Simulates a member's API server: it stores objects, answers requests and feeds watches."""

import jsonpatch

from hyperfed_agent.core.kinds.vcjob import TYPE as JOB
from hyperfed_agent.core.model import Ref
from hyperfed_agent.core.requests import Reply
from hyperfed_agent.core.resources import QUEUE
from tests.simulation.timeline import Periods

NO_ANSWER = Reply(0, reason="Unreachable", message="no answer")
_WRITES = ("create", "replace", "patch", "delete")


def ref_of(obj):
    metadata = obj["metadata"]
    return Ref(obj["apiVersion"], obj["kind"], metadata.get("namespace", ""), metadata["name"])


class ApiServer:
    """Objects are never changed in place, so a lagging watch shows them as they were."""

    def __init__(self, world, cluster):
        self._world, self._cluster = world, cluster
        self.objects = {}
        self.made_by_agent = set()
        self.watcher = None
        self.outage = Periods(world.time)
        self.refusing = False

    def put(self, obj):
        if "uid" not in obj["metadata"]:
            uid = self._world.time.new_uid(self._cluster.name)
            obj = obj | {"metadata": obj["metadata"] | {"uid": uid}}
        self.objects[ref := ref_of(obj)] = obj
        if self.watcher:
            self.watcher(ref, obj, False)
        return obj

    def remove(self, ref):
        obj = self.objects.pop(ref)
        if self.watcher:
            self.watcher(ref, obj, True)

    def answer(self, request):
        verb, ref = request.verb, request.ref
        if self.outage:
            return NO_ANSWER
        if verb == "list":
            items = [obj for at, obj in self.objects.items() if at.kind == ref.kind]
            return Reply(200, {"items": items})
        if verb in ("create", "dry-run"):
            return self._create(request)
        if not (live := self.objects.get(ref)):
            return Reply(404, {"name": ref.name}, "NotFound", "not found")
        uid = live["metadata"]["uid"]
        expected = request.body["metadata"].get("uid") if verb == "replace" else request.uid
        if expected and expected != uid:
            return Reply(409, reason="Conflict", message="the UID is another")
        if verb == "patch":
            try:
                live = jsonpatch.apply_patch(live, list(request.operations))
            except jsonpatch.JsonPatchException as error:
                return Reply(422, reason="Invalid", message=str(error))
        if verb == "delete" and request.grace_seconds == 0:
            self._cluster.force_pod(uid)
        elif verb == "patch" and ref.kind == "Pod":
            owner = live["metadata"].get("ownerReferences", [{}])[0]
            self._world.oracle.agent_writes(self._cluster, verb, ref, owner.get("uid"))
            self._cluster.pod_patched(live)
        elif verb in _WRITES:
            self._world.oracle.agent_writes(self._cluster, verb, ref, uid)
            live = self._change(request, live)
        return Reply(200, live)

    def _create(self, request):
        if self.refusing and request.ref.type == JOB:
            return Reply(403, reason="Forbidden", message="the webhook denied it")
        if request.ref in self.objects:
            return Reply(409, reason="AlreadyExists", message="already exists")
        if request.verb == "dry-run":
            return Reply(200, request.body)
        obj = self.put(request.body)
        self.made_by_agent.add(uid := obj["metadata"]["uid"])
        self._world.oracle.agent_writes(self._cluster, "create", request.ref, uid)
        if request.ref.type == JOB:
            self._cluster.job_created(obj)
        elif request.ref.type == QUEUE:
            self.put(obj | {"status": {"state": "Open"}})
        return Reply(200, obj)

    def _change(self, request, live):
        job = self._cluster.jobs.get(live["metadata"]["uid"])
        if request.verb == "delete":
            if job:
                self._cluster.delete_job(job, foreground=request.propagation == "Foreground")
            else:
                self.remove(request.ref)
            return {"kind": "Status", "status": "Success"}
        live = self.put(request.body if request.verb == "replace" else live)
        if job:
            self._cluster.job_edited(job)
        return live
