"""The quick way to find a module finds what Python's own would, or leaves it to that."""

import sys
import zipfile
from importlib.machinery import PathFinder

import pytest

from milkweed.base.start_up import _ListingFinder


def facts_of(spec):
    return spec and (spec.origin, type(spec.loader), spec.submodule_search_locations, spec.cached)


def test_all_of_the_standard_library_and_our_dependencies():
    names = [*sys.stdlib_module_names, "numpy", "click", "msgspec"]
    found = {name: spec for name in names if (spec := _ListingFinder.find_spec(name, None))}
    assert {"json", "pathlib", "numpy"} <= found.keys()
    for name, spec in found.items():
        assert facts_of(spec) == facts_of(PathFinder.find_spec(name))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("b/m.py", "b/m.py"),
        ("a/m.py b/m/__init__.py", "a/m.py"),
        ("a/m.py a/m/__init__.py", "a/m/__init__.py"),
        ("a/m.py a/m.so", "a/m.so"),
        ("a/m.pyc a/m.py", "a/m.py"),
        ("a/m/data.txt b/m.py", None),
        ("a/m a/m.py b/m.py", None),
    ],
)
def test_the_order(tmp_path, files, expected):
    for name in files.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    path = [str(tmp_path / name) for name in ("missing", "a", "b")]
    spec = _ListingFinder.find_spec("m", path)
    assert (spec and spec.origin) == (expected and str(tmp_path / expected))
    assert not spec or facts_of(spec) == facts_of(PathFinder.find_spec("m", path))


def test_it_does_not_look_past_a_zip_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "first.zip", "w") as archive:
        archive.writestr("m.py", "")
    (tmp_path / "m.py").touch()
    assert not _ListingFinder.find_spec("m", [str(tmp_path / "first.zip"), str(tmp_path)])
