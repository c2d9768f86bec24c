"""Catalogs that a test makes without an agent."""

import os
import stat

from milkweed.abi.layout import CHUNK_SIZE, Flag, Session
from milkweed.abi.settings import Dataset
from milkweed.catalog import Catalog, make_survey
from milkweed.sources import Filter
from milkweed.sources.combined import Sources
from milkweed.sources.folder import Folder
from milkweed.sources.tree import Tree

STORED_SIZES = {"empty": 0, "huge": CHUNK_SIZE + 5, "small": 40}
STORED_TIMES = {"mtime": 10**18 + 1, "ctime": 10**18 + 2}


def survey_of(root, change=lambda tree: None, largest_tier=1 << 30):
    tree = Tree()
    Sources([Dataset(root)]).scanner(tree, Filter([], [])).scan([os.fsencode(root)])
    change(tree)
    return make_survey(tree, largest_tier)


def empty_catalog(path):
    session = Session()
    session.trust.generation = 1
    return Catalog(path, session)


def catalog_with(survey, path):
    catalog = empty_catalog(path)
    catalog.add(survey, survey.scanned_at)
    catalog.index_growth()
    return catalog


def catalog_of(root, path, change=lambda tree: None):
    return catalog_with(survey_of(root, change), path)


def survey_of_the_stored_dataset(ino=7):
    """The dataset of the files that show each stored format. It is made up, since a copy's name
    depends on a ctime, which cannot be set."""
    tree = Tree()
    for path, names, mode in [
        (b"/", ["data"], stat.S_IFDIR),
        (b"/data", STORED_SIZES, stat.S_IFREG),
    ]:
        tree.listed[path] = made = Folder.of_names("\0".join([*names, ""]).encode())
        sizes = [STORED_SIZES.get(name, 0) for name in names]
        fields = {"mode": mode | 0o644, "flags": Flag.KNOWN, "ino": ino, "size": sizes}
        for field, value in (fields | STORED_TIMES).items():
            made.entries[field] = value
    return make_survey(tree, 0)
