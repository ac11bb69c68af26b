"""Makes clients that have tokens of their own."""

import itertools
from dataclasses import replace

import pytest

from hyperfed import Client

_serial = itertools.count()


def new_token(hub, roles, **options):
    """Its name is new, since a shared hub keeps its tokens."""
    return hub.client.create_token(f"test-{next(_serial)}", roles, **options)


@pytest.fixture
def login():
    """`login(hub, secret)` gives a client that is closed with the test."""
    clients = []

    def connect(hub, secret, **options):
        clients.append(Client(replace(hub.config, token=secret), **options))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()
