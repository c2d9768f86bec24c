import socket
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from tap import Tap

from milkweed.pool import KeyPair
from milkweed.ray.link import OPENING_SIZE, Link, Orders, Report

CONTACT = b"the pool's key, in a contact"
ORDERS = Orders([CONTACT], 2, frozenset({7}))


@pytest.fixture
def linked():
    """The driver's end, the agent host's, and the tap between them. Another key has called first."""
    driver, agent_host = KeyPair.new(), KeyPair.new()
    listener = socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    with closing(Tap()) as tap, ThreadPoolExecutor(1) as thread:
        accepted = thread.submit(Link.accept, listener, agent_host.keys_with(driver.public, False))
        with pytest.raises(ConnectionError):
            Link.dial(address, KeyPair.new().keys_with(agent_host.public, True))
        connection = socket.create_connection(("127.0.0.1", tap.port))
        connection.sendall(address[1].to_bytes(2))
        near = Link(connection, driver.keys_with(agent_host.public, True))
        with closing(near), closing(accepted.result()) as far:
            yield near, far, tap


def test_nothing_of_a_message_shows(linked):
    driver, agent_host, tap = linked
    driver.send(ORDERS)
    assert agent_host.receive(Orders) == ORDERS
    agent_host.send(report := Report(contact=CONTACT))
    assert driver.receive(Report) == report
    for line in b"\n".join(stream[OPENING_SIZE:] for stream in tap.streams).split():
        assert b"contact" not in line + b64decode(line)


def test_a_message_that_comes_twice_ends_the_link(linked):
    driver, agent_host, tap = linked
    tap.alter = lambda block: block * 2
    driver.send(ORDERS)
    assert agent_host.receive(Orders) == ORDERS
    with pytest.raises(ConnectionError):
        agent_host.receive(Orders)


def test_so_does_a_closed_connection(linked):
    driver, agent_host, _ = linked
    driver.close()
    with pytest.raises(ConnectionError):
        agent_host.receive(Orders)
