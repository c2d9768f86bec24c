"""The pump's functions are bound from the signatures that its C definitions give."""

import ctypes
import subprocess

import pytest

from milkweed.abi import pump
from milkweed.abi.layout import View
from milkweed.abi.libraries import library


def test_every_exported_function_can_be_bound():
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", library("pump")], text=True)
    functions = [line.split()[2] for line in symbols.splitlines() if line.split()[1] == "T"]
    assert len(functions) > 50
    assert all(getattr(pump, name).argtypes is not None for name in functions)


def test_types_are_those_of_the_c():
    assert pump.size_of_piece.restype is ctypes.c_uint64
    assert list(pump.size_of_piece.argtypes) == [ctypes.POINTER(View), ctypes.c_uint32]
    assert pump.path_of_entry.restype is ctypes.c_char_p
    with pytest.raises(ctypes.ArgumentError):
        pump.size_of_piece(b"not a view", 0)
    with pytest.raises(AttributeError, match="no function"):
        pump.no_such_thing()
