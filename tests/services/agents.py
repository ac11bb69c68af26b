"""Plays an agent. It speaks the gateway's protocol, and has no Kubernetes behind it."""

import itertools
import queue
import secrets
import threading

import grpc
import orjson

from hyperfed import features
from hyperfed.kinds.reading import parts_of
from hyperfed.transport import JoinToken, bearer
from hyperfed.v1 import gateway_pb2 as pb
from hyperfed.v1 import member_pb2 as member
from hyperfed.v1.gateway_pb2_grpc import GatewayServiceStub
from tests.support import until

GPU = "nvidia.com/gpu"
UNIT = 1000
_NODES_PER_PART = 1000


def join(hub, cluster):
    """A new credential for the cluster."""
    secret = JoinToken.decode(hub.client.create_join_token(cluster).token).secret
    request = pb.JoinRequest(secret=secret, nonce=secrets.token_hex())
    return hub.call("Join", request, token="").credential


def node(name, gpus=8):
    amounts = {"cpu": 96, "memory": 1 << 40, "pods": 110, GPU: gpus}
    return member.Node(
        name=name,
        ready=True,
        labels={"kubernetes.io/hostname": name},
        allocatable={resource: amount * UNIT for resource, amount in amounts.items()},
    )


def _key(id_):
    return id_.workload_uid, id_.child, id_.attempt


class ScriptedAgent:
    """Children run at once and until `finish`. Only their GPUs count as used.

    Clear `reading` to make it stop taking orders. `error` is how its stream ended.
    """

    def __init__(self, hub, name, *, nodes=2, gpus=8, credential=None):
        self.hub, self.name = hub, name
        self.credential = credential or join(hub, name)
        self.nodes = {f"{name}-{n}": node(f"{name}-{n}", gpus) for n in range(nodes)}
        self.manifests, self.dependencies, self.companions = {}, {}, {}
        self.created = []
        self.parts, self.echoes, self.error = [], [], None
        self.reading, self.questions = threading.Event(), queue.Queue()
        self._children, self._used = {}, dict.fromkeys(self.nodes, 0)
        self._lock, self._thread = threading.RLock(), None

    def connect(self, *, member_id=None, report=True, questions=("pods",)):
        self.close()
        self.error, self._outgoing, self._channel = None, queue.Queue(), self.hub.open_channel()
        self.reading.set()
        hello = pb.Hello(cluster=self.name, member_id=member_id or self.name, questions=questions)
        self.send(hello=hello)
        for part in self.full_report() if report else ():
            self.send(report=part)
        stub = GatewayServiceStub(self._channel)
        self._call = stub.Connect(self._requests(self._outgoing), metadata=bearer(self.credential))
        self._thread = threading.Thread(target=self._read, daemon=True)
        self._thread.start()
        return self

    def ready(self):
        self.sync()
        until(lambda: self.hub.client.get("cluster", self.name).status.phase == "Ready")
        return self

    def sync(self):
        """Return once the hub has taken in all that was sent so far."""
        sequence = secrets.randbits(60)
        self.send(heartbeat=pb.Heartbeat(sequence=sequence))
        until(lambda: sequence in self.echoes or self.error)
        assert not self.error, self.error

    def close(self):
        if self._thread:
            self._call.cancel()
            self._outgoing.put(None)
            self.reading.set()
            self._thread.join()
            self._channel.close()
            self._thread = None

    def send(self, **message):
        self._outgoing.put(pb.ConnectRequest(**message))

    def answer(self, requests):
        """One call of Answer. Questions wait in `questions`."""
        stub = GatewayServiceStub(self._channel)
        return stub.Answer(iter(requests), metadata=bearer(self.credential), timeout=30)

    def full_report(self):
        nodes = list(self.nodes.values())
        parts = [
            pb.Report(full=True, more=True, nodes=nodes[start : start + _NODES_PER_PART])
            for start in range(0, len(nodes), _NODES_PER_PART)
        ]
        refs = (("Namespace", "default"), ("Queue", "default"))
        last = self._report(self._children.values(), self._used)
        last.full = True
        last.member.kubernetes_version = "v1.34.0"
        last.member.kinds.append("batch.volcano.sh/v1alpha1/Job")
        last.member.features.extend((features.WORKDIR, features.POD_EXEC))
        last.fixtures.extend(member.Fixture(object={"kind": k, "name": n}) for k, n in refs)
        return [*parts, last]

    @property
    def running(self):
        with self._lock:
            return sorted(c.object.name for c in self._children.values() if c.phase == "Running")

    def finish(self, phase="Completed", only=""):
        """End every running child, or the one of this name."""
        with self._lock:
            ended = [child for child in self._children.values() if child.phase == "Running"]
            ended = [child for child in ended if only in ("", child.object.name)]
            touched = [name for child in ended for name in self._release(child)]
            for child in ended:
                child.phase = phase
                for task in child.tasks:
                    setattr(task, "succeeded" if phase == "Completed" else "failed", task.running)
                    task.running = task.bound = 0
            self.send(report=self._report(ended, touched))

    def lose_pods(self):
        """Every running child goes on, but none of its pods does any work."""
        with self._lock:
            running = [child for child in self._children.values() if child.phase == "Running"]
            for task in (task for child in running for task in child.tasks):
                task.faulty = task.bound
            self.send(report=self._report(running, ()))

    @staticmethod
    def _requests(outgoing):
        while True:
            try:
                request = outgoing.get(timeout=5)
            except queue.Empty:
                request = pb.ConnectRequest(heartbeat={})
            if request is None:
                return
            yield request

    def _read(self):
        update = []
        try:
            for response in self._call:
                self.reading.wait()
                if response.HasField("heartbeat"):
                    self.echoes.append(response.heartbeat.sequence)
                    continue
                if response.HasField("question"):
                    self.questions.put(response.question)
                    continue
                orders = response.orders
                self.parts.append((orders.full, orders.more, orders.ByteSize()))
                update.append(orders)
                if not orders.more:
                    with self._lock:
                        self._obey(update)
                    update = []
        except grpc.RpcError as error:
            self.error = error

    def _obey(self, update):
        answers, touched, forgotten = [], [], []
        for part in update:
            for dependency in part.dependencies:
                self.dependencies[dependency.object.name] = orjson.loads(dependency.manifest)
            for ref in part.withdrawn_dependencies:
                self.dependencies.pop(ref.name, None)
            forgotten += [id_ for id_ in part.withdrawn if _key(id_) not in self._children]
        for order in itertools.chain.from_iterable(part.assignments for part in update):
            self.companions[order.object.name] = list(map(orjson.loads, order.companions))
            answer = member.ChildReport(id=order.id, object=order.object)
            if order.intent == member.INTENT_CHECK:
                answer.presence = member.PRESENCE_ACCEPTED
            elif order.intent == member.INTENT_REMOVE:
                answer.presence = member.PRESENCE_GONE
                touched += self._release(self._children.pop(_key(order.id), answer))
            elif order.intent == member.INTENT_CREATE and _key(order.id) not in self._children:
                touched += self._create(answer, orjson.loads(order.manifest))
            else:
                continue
            answers.append(answer)
        report = self._report(answers, touched)
        report.removed_children.extend(forgotten)
        if report.ByteSize():
            self.send(report=report)

    def _create(self, child, manifest):
        self.created.append(child.object.name)
        self.manifests[child.object.name], self._children[_key(child.id)] = manifest, child
        child.presence, child.phase = member.PRESENCE_PRESENT, "Running"
        child.member_uid = secrets.token_hex(8)
        for part in parts_of(manifest):
            left = part.pods
            child.tasks.add(name=part.name, running=left, bound=left)
            # A TrainJob's containers are in its runtime.
            container = next(iter(part.template["spec"]["containers"]), {})
            each = int(container.get("resources", {}).get("limits", {}).get(GPU, 0)) * UNIT
            for name, host in self.nodes.items():
                if not (left and each):
                    break
                if pods := min(left, (host.allocatable[GPU] - self._used[name]) // each):
                    child.usage.add(name=name, used={GPU: pods * each})
                    self._used[name] += pods * each
                    left -= pods
        return [usage.name for usage in child.usage]

    def _release(self, child):
        names = [usage.name for usage in child.usage]
        for usage in child.usage:
            self._used[usage.name] -= usage.used[GPU]
        del child.usage[:]
        return names

    def _report(self, children, nodes):
        usage = [member.NodeUsage(name=name, used={GPU: self._used[name]}) for name in set(nodes)]
        return pb.Report(children=children, usage=usage)
