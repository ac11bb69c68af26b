"""Runs hub replicas on a three-member etcd over TLS. Each can be killed, frozen and restarted.

with Quorum(folder) as etcd, Replicas(folder, etcd) as hubs:
    hubs.start(2)
    hubs.leader().kill()
"""

import signal
from dataclasses import replace

import grpc
from aetcd import rpc

from hyperfed import Client
from hyperfed.config import ClientConfig
from hyperfed.transport import open_blocking_channel
from hyperfed_services.access.credentials import Keys
from hyperfed_services.runtime.pki import Authority
from hyperfed_services.runtime.processes import free_port, spawn
from hyperfed_services.runtime.programs import find_programs
from hyperfed_services.store import format as fmt
from hyperfed_services.store.leadership import leader_key
from tests.services.hubs import COMMAND, Hub
from tests.support import until


class Part:
    """A process that keeps its command, and so its folder and ports, when it starts again."""

    def __init__(self, command, log_path):
        self.command, self.log_path = command, log_path
        self.process, self.frozen = None, False
        self._logged = 0

    def launch(self):
        if not self.running:
            self._logged = len(self.log)
            self.process, self.frozen = spawn(self.command, log=self.log_path), False
        return self

    @property
    def running(self):
        return bool(self.process) and self.process.poll() is None

    @property
    def log(self):
        return self.log_path.read_text(errors="replace") if self.log_path.exists() else ""

    @property
    def recent_log(self):
        """Since it was last launched."""
        return self.log[self._logged :]

    def kill(self, how=signal.SIGKILL):
        if self.running:
            self.process.send_signal(how)
            self.process.wait(30)

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        self.frozen = True

    def thaw(self):
        if self.running:
            self.process.send_signal(signal.SIGCONT)
        self.frozen = False


class EtcdMember(Part):
    def __init__(self, command, log_path, address, credentials):
        super().__init__(command, log_path)
        self.address, self._credentials = address, credentials

    def call(self, stub, method, request, timeout=3):
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        with grpc.secure_channel(self.address, self._credentials, options) as channel:
            return getattr(stub(channel), method)(request, timeout=timeout)

    @property
    def leads(self):
        status = self.call(rpc.MaintenanceStub, "Status", rpc.StatusRequest())
        return status.leader == status.header.member_id


class Quorum:
    """`flags` go to every member. They have etcd's default timeouts."""

    def __init__(self, folder, *flags, size=3):
        folder = folder / "etcd"
        authority = Authority(folder / "pki", "etcd")
        tls, self.client_tls = authority.issue("server"), authority.issue("client")
        files = tls.ca, self.client_tls.key, self.client_tls.cert
        credentials = grpc.ssl_channel_credentials(*(path.read_bytes() for path in files))
        peers = {f"m{n}": f"https://127.0.0.1:{free_port()}" for n in range(size)}
        self.members = []
        for name, peer in peers.items():
            address = f"127.0.0.1:{free_port()}"
            options = {
                "name": name,
                "data-dir": folder / name,
                "listen-client-urls": f"https://{address}",
                "advertise-client-urls": f"https://{address}",
                "listen-peer-urls": peer,
                "initial-advertise-peer-urls": peer,
                "initial-cluster": ",".join(f"{n}={url}" for n, url in peers.items()),
            }
            for side in ("", "peer-"):
                options |= {f"{side}cert-file": tls.cert, f"{side}key-file": tls.key}
                options |= {f"{side}trusted-ca-file": tls.ca, f"{side}client-cert-auth": "true"}
            command = [find_programs("etcd")["etcd"], *(f"--{k}={v}" for k, v in options.items())]
            log = folder / f"{name}.log"
            self.members.append(EtcdMember([*command, *flags], log, address, credentials))

    def __enter__(self):
        return self.heal()

    def __exit__(self, *_):
        for member in self.members:
            member.kill()

    def heal(self):
        """Returns once every member serves."""
        for member in self.members:
            member.launch().thaw()
        for member in self.members:
            self.call("Range", rpc.RangeRequest(key=b"/"), member)
        return self

    def hub_flags(self, members=None):
        """A hub tries the members in this order."""
        tls = self.client_tls
        flags = [f"--etcd=https://{member.address}" for member in members or self.members]
        return [*flags, f"--etcd-ca={tls.ca}", f"--etcd-cert={tls.cert}", f"--etcd-key={tls.key}"]

    @property
    def responsive(self):
        return [member for member in self.members if member.running and not member.frozen]

    def leader(self):
        return until(lambda: next((member for member in self.responsive if member.leads), None))

    def call(self, method, request, member=None):
        def answer():
            try:
                return (member or self.responsive[0]).call(rpc.KVStub, method, request)
            except grpc.RpcError as error:
                raise AssertionError(error.details()) from None

        return until(answer)

    def contents(self):
        """Each of the hub's keys, with its value and revision."""
        found = self.call("Range", rpc.RangeRequest(key=b"/hyperfed/", range_end=b"/hyperfed0"))
        return {kv.key.decode(): (kv.value, kv.mod_revision) for kv in found.kvs}

    def keys(self):
        request = rpc.RangeRequest(key=b"/hyperfed/", range_end=b"/hyperfed0", keys_only=True)
        return [kv.key.decode() for kv in self.call("Range", request).kvs]

    def get(self, key):
        found = self.call("Range", rpc.RangeRequest(key=key.encode())).kvs
        return fmt.decode(found[0].value) if found else None

    def put(self, key, value):
        self.call("Put", rpc.PutRequest(key=key.encode(), value=value))

    def empty(self):
        self.call("DeleteRange", rpc.DeleteRangeRequest(key=b"/", range_end=b"0"))


class Replica(Part):
    """A hub process. A `ScriptedAgent` can take it for its hub."""

    call, refusal = Hub.call, Hub.refusal

    def __init__(self, folder, keys, flags):
        self.folder, self.address = folder, f"127.0.0.1:{free_port()}"
        command = [*COMMAND, "hub", "--data-dir", folder, "--listen", self.address, *flags]
        super().__init__(command, folder.with_suffix(".log"))
        self.config = ClientConfig((self.address,), keys.admin_token, keys.authority.cert_pem)
        self.client = self.channel = None

    def start(self):
        """Returns once it serves."""
        self.launch()
        until(lambda: "listening on" in self.recent_log or not self.running)
        assert self.running, self.recent_log
        self.disconnect()
        self.client, self.channel = Client(self.config), self.open_channel()
        return self

    def open_channel(self):
        return open_blocking_channel(self.address, self.config.ca_pem)

    def disconnect(self):
        for connection in filter(None, (self.client, self.channel)):
            connection.close()


class Replicas:
    """Hubs that share one `pki` folder and one etcd."""

    def __init__(self, folder, etcd):
        self.folder, self.etcd, self.all = folder, etcd, []
        self.keys = Keys(folder)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for hub in self.all:
            hub.kill()
            hub.disconnect()

    def add(self, *flags, etcd_members=None):
        """A hub that has not been started."""
        flags = ["--pki-dir", self.folder / "pki", *self.etcd.hub_flags(etcd_members), *flags]
        self.all.append(Replica(self.folder / f"hub-{len(self.all)}", self.keys, flags))
        return self.all[-1]

    def start(self, count, *flags):
        launched = [self.add(*flags).launch() for _ in range(count)]
        return [hub.start() for hub in launched]

    def restore_flags(self):
        pki = ["--pki-dir", self.folder / "pki"]
        return ["--data-dir", self.folder / "restore", *pki, *self.etcd.hub_flags()]

    def leader(self, role=fmt.CONTROLLER):
        address = until(lambda: self.etcd.get(leader_key(role)))["address"]
        return next(hub for hub in self.all if hub.address == address)

    def config(self, *hubs):
        """For a client that tries these hubs, or all, in order."""
        return replace(self.all[0].config, hubs=tuple(hub.address for hub in hubs or self.all))
