"""How an agent finds its first contact with no directory: at tcp://HOST:PORT.

Whichever agent can listen there does, beside its own port. The pool's key is made from the user's
secret, so nothing need be handed out.
"""

import errno
import hashlib
import ipaddress
import os
import socket
from collections.abc import Callable
from contextlib import suppress

from milkweed.abi import pump
from milkweed.abi.settings import SECRET_VARIABLE, Endpoint
from milkweed.pool.roster import Address
from milkweed.pool.wire import Listener, is_an_agent

MOST_WAITING = 128


def key_from_secret(purpose: bytes = b"pool") -> bytes:
    """Returns the pool's key. It is slow on purpose: whoever sees a handshake can test guesses."""
    secret = os.fsencode(os.environ.get(SECRET_VARIABLE, "").strip())
    return hashlib.scrypt(secret, salt=b"milkweed " + purpose, n=1 << 14, r=8, p=1, dklen=32)


def addresses_of(endpoint: Endpoint) -> list[Address]:
    """Looks the name up afresh, since a pod's may come late, and move. Raises OSError."""
    found = socket.getaddrinfo(endpoint.host, endpoint.port, type=socket.SOCK_STREAM)
    found.sort(key=lambda each: (each[0], each[4]))  # All nodes try the same one first.
    return [Address(str(each[4][0]), endpoint.port) for each in found]


class TcpMeeting:
    def __init__(
        self, endpoint: Endpoint, pool_key: bytes, greet: Callable[[Address], bool]
    ) -> None:
        self._endpoint, self._pool_key, self._greet = endpoint, pool_key, greet
        self.is_here = False
        self.trouble = ""  # why the last visit failed

    def attend(self) -> bool:
        """Tries once. Returns whether this node listens there, or has met the one that does."""
        if self.is_here:
            return True
        try:
            addresses = addresses_of(self._endpoint)
        except OSError as error:
            self.trouble = f"its name is not known here ({error.strerror})"
            return False
        refusal = self._try_to_listen(addresses[0])
        if self.is_here or any(map(self._greet, addresses)):
            return True
        if any(map(is_an_agent, addresses)):
            self.trouble = f"the agent there has another {SECRET_VARIABLE}, or another release"
        else:
            self.trouble = refusal or "no agent answers there: it must be one of the job's nodes"
        return False

    def _try_to_listen(self, address: Address) -> str | None:
        """Listens there if it can. Returns why not, if the address is this node's."""
        host = "0.0.0.0" if self._is_own_name_for_loopback(address) else address.host
        try:
            listener = Listener(host, address.port, MOST_WAITING, pump.admit_peer)
        except OSError as error:
            is_ours = error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
            cause = os.strerror(error.errno or 0)
            return f"this node cannot listen there ({cause})" if is_ours else None
        listener.pool_key, self.is_here = self._pool_key, True
        listener.open()
        return None

    def _is_own_name_for_loopback(self, address: Address) -> bool:
        """Returns whether our own name has given a loopback address, as Debian's 127.0.1.1 is."""
        with suppress(ValueError):
            is_own = self._endpoint.host.partition(".")[0] == socket.gethostname().partition(".")[0]
            is_named = is_own and self._endpoint.host != "localhost"
            return is_named and ipaddress.ip_address(address.host).is_loopback
        return False
