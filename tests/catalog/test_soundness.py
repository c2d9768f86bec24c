"""A catalog from another node is checked before any shim follows it."""

import os
import stat

import numpy as np
import pytest

from milkweed.abi.layout import PATH_SIZE, Flag, Session
from milkweed.abi.settings import Dataset
from milkweed.catalog import Catalog, write_catalog
from milkweed.catalog.soundness import is_sound
from milkweed.sources import Filter
from milkweed.sources.combined import Sources
from milkweed.sources.tree import Tree

EDITS = {
    "a listing beyond the entries": ("sub", "link", 1 << 30),
    "another directory's listing": ("sub", "link", 1),
    "a file with a listing": ("sub/file", "flags", Flag.KNOWN | Flag.LISTED),
    "a directory that is a hard link": ("sub", "flags", Flag.KNOWN | Flag.ALIAS),
    "a directory with no files that is a link": ("sub", "mode", stat.S_IFLNK),
}


@pytest.fixture
def catalog(tmp_path):
    (root := tmp_path / "data" / "sub").mkdir(parents=True)
    (root / "file").write_text("x")
    (root / "link").symlink_to("file")
    Sources([Dataset(root.parent)]).list(tree := Tree(), Filter([], []))
    write_catalog(tree, tmp_path / "catalog", 1 << 30)
    return Catalog(tmp_path / "catalog", Session())


def names_of(catalog):
    return np.frombuffer(catalog.content, np.uint8)[-catalog.view.catalog.contents.names_size :]


def check(catalog, entries, names):
    return is_sound(entries, catalog.units, catalog.pieces, np.zeros(1, np.uint32), names)


@pytest.mark.parametrize("edit", EDITS)
def test_a_number_that_leads_astray(catalog, tmp_path, edit):
    name, field, value = EDITS[edit]
    entries = catalog.entries.copy()
    assert check(catalog, entries, names_of(catalog))
    entries[field][catalog.find(os.fsencode(tmp_path / "data" / name))[0]] = value
    assert not check(catalog, entries, names_of(catalog))


@pytest.mark.parametrize(
    ("length", "is_good"), [(0, False), (PATH_SIZE - 1, True), (PATH_SIZE, False)]
)
def test_a_links_target(catalog, tmp_path, length, is_good):
    entries, names = catalog.entries.copy(), names_of(catalog)
    entries["name_at"][catalog.find(os.fsencode(tmp_path / "data/sub/link"))[0]] = len(names)
    longer = np.frombuffer(names.tobytes() + b"link\0" + b"t" * length + b"\0", np.uint8)
    assert check(catalog, entries, longer) == is_good
