"""ctypes trusts whatever pump.py declares, so it is held against the C here."""

import ctypes
import re
from pathlib import Path

from milkweed import pump

SOURCES = sorted((Path(__file__).parents[2] / "pump").glob("*.c"))
SCALARS = {
    "void": None,
    "bool": ctypes.c_bool,
    "int": ctypes.c_int,
    "long": ctypes.c_long,
    "size_t": ctypes.c_size_t,
    "int64_t": ctypes.c_int64,
    "uint8_t": ctypes.c_uint8,
    "uint32_t": ctypes.c_uint32,
    "uint64_t": ctypes.c_uint64,
}


def kind_in_c(declaration):
    return "pointer" if "*" in declaration else SCALARS[declaration.split()[0]]


def kind_in_python(declared):
    is_pointer = declared in (ctypes.c_char_p, ctypes.c_void_p) or hasattr(declared, "contents")
    return "pointer" if is_pointer else declared


def test_every_export_is_bound_with_its_own_types():
    text = "".join(source.read_text() for source in SOURCES)
    exported = {
        name: [kind_in_c(result), *(kind_in_c(p) for p in parameters.split(",") if p != "void")]
        for result, name, parameters in re.findall(r"EXPORT ([\w *]+?)(\w+)\(([^)]*)\)", text)
    }
    bound = {
        name: list(map(kind_in_python, [function.restype, *function.argtypes]))
        for name, function in vars(pump).items()
        if hasattr(function, "argtypes")
    }
    assert bound == exported
