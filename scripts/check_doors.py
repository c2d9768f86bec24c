"""Checks that each package is entered by its front door. import-linter checks the rest.

A package's `__all__` is its door. From outside, only the names in it may be imported. A name may
be that of a module, where loading the whole package would cost start-up time.
"""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

SOURCE = Path(__file__).parent.parent / "src"


def door_of(package: Path) -> list[str]:
    for node in ast.parse((package / "__init__.py").read_text()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return ast.literal_eval(node.value)
    return []


def imported_names(file: Path) -> Iterator[tuple[int, str]]:
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((node.lineno, prefix + alias.name) for alias in node.names)


def trespasses(file: Path) -> Iterator[str]:
    for line, name in imported_names(file):
        package, parts = SOURCE, name.split(".")
        while parts and (package / parts[0]).is_dir():
            package /= parts.pop(0)
        is_outside = not file.is_relative_to(package)
        if is_outside and parts and parts[0] not in door_of(package):
            yield f"{file}:{line}: {parts[0]} is not in the __all__ of {package.name}"


if __name__ == "__main__":
    sys.exit("\n".join(each for file in SOURCE.rglob("*.py") for each in trespasses(file)) or 0)
