"""Finds a function of the mmap family as a linked program does. ctypes uses dlsym, which passes over
our hooks for those."""

import ctypes
import os

OLDEST = {"x86_64": b"GLIBC_2.2.5", "aarch64": b"GLIBC_2.17"}[os.uname().machine]


def linked(name: str):
    """The function takes and returns numbers, and raises OSError if it fails."""
    dlvsym = ctypes.CDLL(None).dlvsym
    dlvsym.restype = ctypes.c_void_p
    result_type = ctypes.c_long if name in ("mmap", "mremap") else ctypes.c_int
    function = ctypes.CFUNCTYPE(result_type, use_errno=True)(dlvsym(None, name.encode(), OLDEST))

    def call(*arguments: int) -> int:
        if (result := function(*map(ctypes.c_long, arguments))) == -1:
            raise OSError(ctypes.get_errno(), name)
        return result

    return call
