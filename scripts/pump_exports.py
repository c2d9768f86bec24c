"""Prints a C header from the pump's exported definitions: their prototypes for C, and their
signatures as JSON for abi/pump.py.

    python scripts/pump_exports.py FILE.c...
"""

import json
import re
import sys
from pathlib import Path

DEFINITION = re.compile(r"^(BLOCKING|QUICK) ([\w *]+?)(\w+)\(([^)]*)\)", re.MULTILINE)


def type_name(declaration: str) -> str:
    """A structure's name for a pointer to one; otherwise a ctypes type, without its `c_`."""
    base = re.split(r"[ *]", declaration.strip().removeprefix("const "))[0]
    if "*" in declaration and base[0].isupper():
        return base
    if "*" in declaration or "[]" in declaration:
        return "void_p"
    return re.sub(r"(?<=\d)_t$", "", base)


def main(sources: list[str]) -> None:
    print("/* Written by the build from the pump's definitions. */\n#pragma once\n")
    signatures = {}
    for source in sources:
        for speed, result, name, text in DEFINITION.findall(Path(source).read_text()):
            parameters = " ".join(text.split())
            print(f"{speed} {result}{name}({parameters});")
            returns = "char_p" if result == "const char *" else type_name(result)
            takes = [type_name(each) for each in parameters.split(",") if each != "void"]
            signatures[name] = [speed, returns, *takes]
    print(f"\n#define PUMP_SIGNATURES {json.dumps(json.dumps(signatures))}")


if __name__ == "__main__":
    main(sys.argv[1:])
