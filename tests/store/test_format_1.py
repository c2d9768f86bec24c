"""Copies of format 1 are taken over, unless their directory may have been swapped for its twin."""

import stat

import numpy as np
import pytest
from catalogs import catalog_with

from milkweed.abi.layout import Flag
from milkweed.catalog import make_survey
from milkweed.sources.folder import Folder
from milkweed.sources.tree import SECOND, Tree
from milkweed.store.format_1 import may_be_swapped

LAST_JOB = 200


@pytest.mark.parametrize(
    ("mtime", "ctime", "nanoseconds", "is_doubted"),
    [
        pytest.param(100, 100, 0, False, id="untouched"),
        pytest.param(300, 300, 0, False, id="a file was added"),
        pytest.param(100, 150, 0, False, id="moved before the last job"),
        pytest.param(100, 300, 0, True, id="moved since"),
        pytest.param(100, 300, 5, False, id="moved since, where times tell files apart"),
    ],
)
def test_a_directory_above_the_file(tmp_path, mtime, ctime, nanoseconds, is_doubted):
    tree = Tree()
    for path, name, mode, times in [
        (b"/", b"data", stat.S_IFDIR, (mtime * SECOND, ctime * SECOND)),
        (b"/data", b"sub", stat.S_IFDIR, (100 * SECOND,) * 2),
        (b"/data/sub", b"file", stat.S_IFREG, (100 * SECOND + nanoseconds,) * 2),
    ]:
        tree.listed[path] = folder = Folder.of_names(name + b"\0")
        folder.entries[["mode", "flags", "mtime", "ctime"]] = mode, Flag.KNOWN, *times
    catalog = catalog_with(make_survey(tree, 0), tmp_path / "catalog")
    assert may_be_swapped(catalog, np.zeros(1, np.uint32), LAST_JOB).tolist() == [is_doubted]
