"""Creates a namespace in a real member, and reads and writes the objects in it."""

from hyperfed.kube import KubeError
from hyperfed_sandbox.standin.node.kubelet import EXIT_CODE, RUN_SECONDS
from hyperfed_sandbox.standin.objects import KINDS, header_of, path_of
from tests.support import eventually


class Namespace:
    def __init__(self, client, name):
        self.client = client
        self.name = name

    async def open(self, labels=None):
        await self.create("Namespace", {"metadata": {"name": self.name, "labels": labels or {}}})
        await eventually(lambda: self.get("ServiceAccount", "default"))
        return self

    def path(self, kind, name=""):
        return path_of(kind, "" if kind in ("Node", "Queue", "Namespace") else self.name, name)

    async def create(self, kind, obj):
        header = header_of(kind)
        return await self.client.create(self.path(kind), header | obj)

    async def get(self, kind, name):
        try:
            return await self.client.get(self.path(kind, name))
        except KubeError as error:
            if error.status != 404:
                raise
            return None

    async def list(self, kind):
        return (await self.client.get(self.path(kind)))["items"]

    async def names(self, kind):
        return sorted(obj["metadata"]["name"] for obj in await self.list(kind))

    async def holds(self, kind, names):
        async def check():
            assert await self.names(kind) == names
            return True

        await eventually(check)

    async def reaches(self, phase, name="j", **counts):
        async def check():
            status = (await self.get("Job", name)).get("status", {})
            assert status.get("state", {}).get("phase") == phase
            assert {key: status.get(key, 0) for key in counts} == counts
            return status

        return await eventually(check)

    async def open_queue(self, name, **spec):
        async def is_open():
            return (await self.get("Queue", name)).get("status", {}).get("state") == "Open"

        await self.create("Queue", {"metadata": {"name": name}, "spec": spec})
        await eventually(is_open)

    async def event(self, reason, text=""):
        async def check():
            events = await self.list("Event")
            return [e for e in events if e["reason"] == reason and text in e["message"]]

        return (await eventually(check))[0]

    async def end_pod(self, name, code=0):
        marks = {RUN_SECONDS: "0", EXIT_CODE: str(code)}
        await self.client.patch(self.path("Pod", name), {"metadata": {"annotations": marks}})

    async def command(self, action, kind="Job", name="j"):
        uid = (await self.get(kind, name))["metadata"]["uid"]
        target = {"apiVersion": KINDS[kind][0], "kind": kind, "name": name, "uid": uid}
        metadata = {"generateName": "command-"}
        await self.create("Command", {"metadata": metadata, "action": action, "target": target})
