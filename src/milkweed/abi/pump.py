"""The agent's C library. Any function that native/pump exports is an attribute of this module.

The definitions in C are the only place where signatures are written. The build collects them into
the library (scripts/pump_exports.py), and each function is bound from there when it is first used.
"""

import ctypes as c
import json
import os
from typing import Any

from milkweed.abi import layout
from milkweed.abi.layout import Status
from milkweed.abi.libraries import library
from milkweed.abi.transfer_errors import TransferError

_PATH = os.fspath(library("pump"))
# QUICK functions keep the GIL, since giving it up would cost more than they do.
_LIBRARY = {"BLOCKING": c.CDLL(_PATH, use_errno=True), "QUICK": c.PyDLL(_PATH)}
_SIGNATURES = json.loads(c.c_char_p.in_dll(_LIBRARY["QUICK"], "pump_signatures").value or b"")


def _type_named(name: str) -> Any:
    if name == "void":
        return None
    return c.POINTER(getattr(layout, name)) if name[0].isupper() else getattr(c, f"c_{name}")


def __getattr__(name: str) -> Any:
    if name not in _SIGNATURES:
        raise AttributeError(f"the pump has no function {name}")
    speed, *types = _SIGNATURES[name]
    function = getattr(_LIBRARY[speed], name)
    function.restype, *function.argtypes = map(_type_named, types)
    globals()[name] = function
    return function


_copy_range = __getattr__("copy_range")


def last_error() -> OSError:
    number = c.get_errno()
    return OSError(number, os.strerror(number))


def checked(result: int) -> int:
    """Returns the result of a function that fails with -1, or raises its errno."""
    if result < 0:
        raise last_error()
    return result


def raise_for(status: int) -> None:
    """Raises the error that a Status stands for, if any."""
    if status == Status.UNWRITABLE:
        raise last_error()
    if status != Status.OK:
        raise TransferError(status)


def checksum_of_file(descriptor: int, size: int, offset: int = 0) -> int:
    checksum = c.c_uint64()
    raise_for(_copy_range(descriptor, offset, size, -1, 0, c.byref(checksum)))
    return checksum.value


def as_bytes(table: Any) -> Any:
    """Returns a pointer into a writable buffer, which it keeps alive."""
    return c.cast((c.c_uint8 * len(table)).from_buffer(table), c.POINTER(c.c_uint8))
