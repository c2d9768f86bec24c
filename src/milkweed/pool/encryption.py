"""The keys of an encrypted connection, and the cipher that the pump uses with them.

All of it is libsodium's, from PyNaCl: X25519 with BLAKE2b for the keys, and AEGIS-128L for the
records (native/pump/link.c). It is imported late, since a pool in the clear has no use for it.
"""

from functools import cache
from typing import NamedTuple

from milkweed.abi import pump
from milkweed.abi.layout import LINK_KEY_SIZE

PUBLIC_SIZE = 32


class Keys(NamedTuple):
    receiving: bytes
    sending: bytes


class KeyPair(NamedTuple):
    """The keys for one connection only, so that a key which leaks later opens no recording of it."""

    public: bytes
    secret: bytes

    @classmethod
    def new(cls) -> "KeyPair":
        from nacl.bindings import crypto_kx_keypair

        return cls(*crypto_kx_keypair())

    def keys_with(self, theirs: bytes, is_caller: bool) -> Keys:
        """Raises ConnectionError if `theirs` is no public key."""
        from nacl.bindings import crypto_kx_client_session_keys, crypto_kx_server_session_keys
        from nacl.exceptions import CryptoError

        derive = crypto_kx_client_session_keys if is_caller else crypto_kx_server_session_keys
        try:
            return Keys(*derive(self.public, self.secret, theirs))
        except CryptoError:
            raise ConnectionError from None


def require_encryption() -> None:
    """Turns encryption on for good, since what came encrypted must not go on in the clear."""
    pump.refuse_clear_links()


def is_encryption_required() -> bool:
    return bool(pump.are_clear_links_refused())


def begin_link(connection: int, keys: Keys | None) -> None:
    """Tells the pump how to talk on a new connection with another node."""
    if keys:
        _give_the_pump_its_cipher()
    receiving, sending = (key[:LINK_KEY_SIZE] for key in keys) if keys else (None, None)
    pump.checked(pump.begin_link(connection, receiving, sending))


@cache
def _give_the_pump_its_cipher() -> None:
    """Passes the cipher by address, so that the pump links no library and never takes the GIL."""
    from nacl._sodium import ffi, lib

    functions = (ffi.addressof(lib, f"crypto_aead_aegis128l_{way}crypt") for way in ("en", "de"))
    pump.use_cipher(*(int(ffi.cast("uintptr_t", function)) for function in functions))
