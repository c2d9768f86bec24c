"""A relay on loopback through which a test's agents make all their calls to each other."""

import socket
import threading
from contextlib import suppress

from testbed import patching_the_agent

REDIRECTION = """
    import socket
    connect = socket.socket.connect
    def through_the_tap(connection, address):
        if not isinstance(address, tuple) or not isinstance(address[0], bytes):  # not wire.py's
            return connect(connection, address)
        connect(connection, ("127.0.0.1", {port}))
        connection.sendall(address[1].to_bytes(2))
    socket.socket.connect = through_the_tap
"""


class Tap:
    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.streams = []  # all that has passed, for each direction of each connection
        self.alter = lambda block: block
        threading.Thread(target=self._accept, daemon=True).start()

    def environment(self, cluster):
        return patching_the_agent(cluster, REDIRECTION.format(port=self.port))

    def has_seen(self, text):
        return any(text in bytes(stream) for stream in self.streams)

    def bytes_seen(self):
        return sum(map(len, self.streams))

    def _accept(self):
        with suppress(OSError):
            while True:
                caller = self._listener.accept()[0]
                threading.Thread(target=self._join, args=[caller], daemon=True).start()

    def _join(self, caller):
        with caller, suppress(OSError):
            port = int.from_bytes(caller.recv(2, socket.MSG_WAITALL))
            with socket.create_connection(("127.0.0.1", port)) as callee:
                back = threading.Thread(target=self._pass, args=[callee, caller], daemon=True)
                back.start()
                self._pass(caller, callee)
                back.join()

    def _pass(self, source, to):
        self.streams.append(stream := bytearray())
        with suppress(OSError):
            to.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while block := source.recv(1 << 20):
                stream += block
                to.sendall(self.alter(block))
        with suppress(OSError):
            to.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
