"""Prints src/milkweed/abi/layout.py as a C header."""

import ctypes
import enum
import runpy
from pathlib import Path


def declare(kind: type, name: str) -> str:
    if issubclass(kind, ctypes.Array):
        return declare(kind._type_, f"{name}[{kind._length_}]")
    if issubclass(kind, ctypes._Pointer):
        return declare(kind._type_, f"*{name}")
    if issubclass(kind, ctypes.Structure):
        return f"{kind.__name__} {name}"
    if kind is ctypes.c_char:
        return f"char {name}"
    sign = "" if kind(-1).value < 0 else "u"
    return f"{sign}int{8 * ctypes.sizeof(kind)}_t {name}"


def main() -> None:
    print("/* Written by the build from layout.py. */\n#pragma once\n#include <stdint.h>\n")
    layout = runpy.run_path(str(Path(__file__).parent.parent / "src/milkweed/abi/layout.py"))
    for name, value in layout.items():
        if isinstance(value, int):
            print(f"#define {name} {value}{'u' if value >> 31 else ''}")
        elif isinstance(value, enum.EnumType) and len(value):
            members = (f"{name.upper()}_{member.name} = {member.value}" for member in value)
            print(f"enum {{ {', '.join(members)} }};")
        elif isinstance(value, type) and issubclass(value, ctypes.Structure):
            fields = "".join(f"    {declare(kind, field)};\n" for field, kind in value._fields_)
            print(f"typedef struct {{\n{fields}}} {name};")
            print(f'_Static_assert(sizeof({name}) == {ctypes.sizeof(value)}, "{name}");')


if __name__ == "__main__":
    main()
