"""Starts and stops a real `hyperfed hub` process, which runs its own etcd."""

import signal
import sys
from contextlib import suppress

import grpc
import psutil
from aetcd import rpc

from hyperfed import Client
from hyperfed.config import ClientConfig
from hyperfed.transport import bearer, open_blocking_channel
from hyperfed.v1 import aggregator_pb2_grpc, api_pb2_grpc, controller_pb2_grpc, gateway_pb2_grpc
from hyperfed_services.runtime.processes import free_port, spawn
from hyperfed_services.store.cipher import Cipher
from tests.support import until

COMMAND = (sys.executable, "-m", "hyperfed_cli")
_STUBS = (
    api_pb2_grpc.ApiServiceStub,
    controller_pb2_grpc.ControllerServiceStub,
    aggregator_pb2_grpc.AggregatorServiceStub,
    gateway_pb2_grpc.GatewayServiceStub,
)


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Hub:
    """It keeps its folder and its port when it is started again."""

    def __init__(self, folder, *flags):
        self.folder, self._flags = folder / "hub", flags
        self.config_path, self.log_path = self.folder / "config.yaml", folder / "hub.log"
        self.address = f"127.0.0.1:{free_port()}"
        self.process = self.client = self.channel = None

    def start(self, *more_flags):
        self.close()
        self.log_path.write_text("")
        flags = ["--data-dir", self.folder, "--listen", self.address, *self._flags, *more_flags]
        self.process = spawn([*COMMAND, "hub", *flags], log=self.log_path)
        until(lambda: "listening on" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        self.config = ClientConfig.load(self.config_path)
        self.client, self.channel = Client(self.config), self.open_channel()
        return self

    def stop(self, how=signal.SIGKILL):
        """Returns the exit status, once its etcd has gone too."""
        children = psutil.Process(self.process.pid).children()
        self.process.send_signal(how)
        status = self.process.wait(30)
        until(lambda: not any(map(alive, children)))
        return status

    def close(self):
        if self.process and self.process.poll() is None:
            self.stop()
        for connection in filter(None, (self.client, self.channel)):
            connection.close()

    @property
    def log(self):
        return self.log_path.read_text()

    @property
    def memory(self):
        return psutil.Process(self.process.pid).memory_info().rss

    @property
    def cpu_seconds(self):
        """Unlike the time on the clock, it doesn't depend on what else the machine does."""
        return sum(psutil.Process(self.process.pid).cpu_times()[:2])

    @property
    def etcd(self):
        """Its etcd's process, or None between two."""
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.Error):
                if alive(child) and child.name() == "etcd":
                    return child
        return None

    def open_channel(self):
        config = self.config
        return open_blocking_channel(self.address, config.ca_pem, plaintext=config.plaintext)

    def call(self, method, request, token=None):
        """A call without the SDK. It has the clients' token unless another, or "", is given."""
        methods = {k: v for stub in _STUBS for k, v in vars(stub(self.channel)).items()}
        token = self.config.token if token is None else token
        return methods[method](request, metadata=bearer(token) if token else (), timeout=30)

    def refusal(self, method, request, token=None):
        """The error that such a call ends with."""
        try:
            answer = self.call(method, request, token)
            if isinstance(answer, grpc.Call):
                next(answer)
        except grpc.RpcError as error:
            return error
        raise AssertionError(f"{method} was not refused")

    def on_etcd(self, method, request):
        flags = dict(word.partition("=")[::2] for word in self.etcd.cmdline())
        address = flags["--listen-client-urls"].removeprefix("https://")
        pki = self.folder / "etcd" / "pki"
        pems = [(pki / name).read_bytes() for name in ("ca.crt", "client.key", "client.crt")]
        with grpc.secure_channel(address, grpc.ssl_channel_credentials(*pems)) as channel:
            return getattr(rpc.KVStub(channel), method)(request, timeout=10)

    @property
    def revision(self):
        return self.on_etcd("Range", rpc.RangeRequest(key=b"/")).header.revision

    def compact(self):
        """Make etcd forget all its history."""
        self.on_etcd("Compact", rpc.CompactionRequest(revision=self.revision))

    @property
    def cipher(self):
        return Cipher.of_folder(self.folder / "pki")

    def stored_keys(self):
        request = rpc.RangeRequest(key=b"/", range_end=b"0", keys_only=True)
        return [entry.key.decode() for entry in self.on_etcd("Range", request).kvs]
