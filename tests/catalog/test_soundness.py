"""A survey from another node is checked before any shim follows it."""

import os
import stat

import numpy as np
import pytest
from catalogs import survey_of

from milkweed.abi.layout import PATH_SIZE, Flag
from milkweed.catalog.soundness import is_sound
from milkweed.catalog.survey import _tables_in

EDITS = {
    "a listing beyond the entries": ("sub", "link", 1 << 30),
    "another directory's listing": ("sub", "link", 1),
    "a file with a listing": ("sub/file", "flags", Flag.KNOWN | Flag.LISTED),
    "a directory that is a hard link": ("sub", "flags", Flag.KNOWN | Flag.HARD_LINK),
    "a directory with no files that is a link": ("sub", "mode", stat.S_IFLNK),
}


@pytest.fixture
def survey(tmp_path):
    (root := tmp_path / "data" / "sub").mkdir(parents=True)
    (root / "file").write_text("x")
    (root / "link").symlink_to("file")
    return survey_of(root.parent)


def number_of(survey, path):
    return list(map(survey.path_of, range(len(survey.entries)))).index(os.fsencode(path))


@pytest.mark.parametrize("edit", EDITS)
def test_a_number_that_leads_astray(survey, tmp_path, edit):
    name, field, value = EDITS[edit]
    entries, units, pieces, _, names = _tables_in(survey.content)
    assert is_sound(entries, units, pieces, names)
    entries[field][number_of(survey, tmp_path / "data" / name)] = value
    assert not is_sound(entries, units, pieces, names)


@pytest.mark.parametrize(
    ("length", "is_good"), [(0, False), (PATH_SIZE - 1, True), (PATH_SIZE, False)]
)
def test_a_links_target(survey, tmp_path, length, is_good):
    entries, units, pieces, _, names = _tables_in(survey.content)
    entries["name_at"][number_of(survey, tmp_path / "data/sub/link")] = len(names)
    longer = np.frombuffer(names.tobytes() + b"link\0" + b"t" * length + b"\0", np.uint8)
    assert is_sound(entries, units, pieces, longer) == is_good
