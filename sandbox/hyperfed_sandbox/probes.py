"""Checks whether a server on loopback answers."""

import http.client
import ssl
from contextlib import closing
from dataclasses import dataclass

from hyperfed_services.runtime.pki import TlsFiles


@dataclass(frozen=True, slots=True)
class Probe:
    port: int
    path: str
    tls: TlsFiles

    def passes(self) -> bool:
        context = ssl.create_default_context(cafile=self.tls.ca)
        context.load_cert_chain(self.tls.cert, self.tls.key)
        # Unlike urllib, http.client heeds no proxy variables.
        connection = http.client.HTTPSConnection("127.0.0.1", self.port, timeout=5, context=context)
        try:
            with closing(connection):
                connection.request("GET", self.path)
                response = connection.getresponse()
                response.read()
                return response.status == 200
        except (OSError, http.client.HTTPException):
            return False
