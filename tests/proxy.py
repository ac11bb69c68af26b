"""Runs a TCP proxy on loopback, so that a test can cut one connection and no other."""

import socket
import ssl
import threading
from contextlib import suppress

from hyperfed_services.runtime.processes import free_port


class Proxy:
    def __init__(self, target):
        host, _, port = target.rpartition(":")
        self._target = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", free_port()))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets = set()
        self._refusing = False
        self._flowing = threading.Event()
        self._flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Reset every connection, and each new one."""
        self._refusing = True
        for end in list(self._sockets):
            self._drop(end)

    def swallow(self):
        """Keep the connections open, and pass nothing."""
        self._flowing.clear()

    def mend(self):
        self._refusing = False
        self._flowing.set()

    def close(self):
        self.cut()
        self._flowing.set()
        self._drop(self._listener)

    def _drop(self, end):
        self._sockets.discard(end)
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
        end.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                self._connect(self._listener.accept()[0])

    def _connect(self, client):
        try:
            server = socket.create_connection(self._target)
        except OSError:
            return self._drop(client)
        for source, sink in ((client, server), (server, client)):
            self._sockets.add(source)
            threading.Thread(target=self._pump, args=(source, sink), daemon=True).start()
        return None

    def _pump(self, source, sink):
        with suppress(OSError):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while not self._refusing and (data := source.recv(1 << 16)):
                self._flowing.wait()
                sink.sendall(data)
        self._flowing.wait()
        self._drop(source)
        self._drop(sink)


class Ingress(Proxy):
    """Passes TLS through if the handshake asks for one of `names`, and hangs up otherwise."""

    def __init__(self, target, names):
        self._names, self.asked = names, []
        super().__init__(target)
        self.named = self.address.replace("127.0.0.1", "localhost")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _connect(self, client):
        context, incoming, names = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.MemoryBIO(), []
        context.sni_callback = lambda _, name, __: names.append(name)
        with suppress(OSError):
            incoming.write(client.recv(1 << 16, socket.MSG_PEEK))
            context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True).do_handshake()
        self.asked += names
        return super()._connect(client) if {*names} & {*self._names} else self._drop(client)
