"""What a catalog shows of Python environments, which are large and mostly unused."""

import re

import numpy as np

from milkweed.abi.layout import Flag, Use
from milkweed.catalog.mapped import Catalog
from milkweed.catalog.survey import Survey
from milkweed.sources.folder import Indices

_CODE = re.compile(
    rb"/((site|dist)-packages|__pycache__|lib/python[\d.]+t?)(/|\Z)|\.(py|so[.\d]*)\Z"
)
# pip, uv and conda add or remove a name in one of these, whatever they install.
INSTALLED_INTO = (b"site-packages", b"dist-packages", b"conda-meta")
MOST_DIRECTORIES = 50_000


def is_code(catalog: Catalog, entry: int) -> bool:
    return bool(_CODE.search(catalog.path_of(entry)))


def is_seldom_read(catalog: Catalog, entry: int) -> bool:
    """Returns whether the entry is in an environment, most of which is never used. Bytecode is not
    counted, since a package imports most of its own modules."""
    parent = catalog.view.entries[entry].parent
    return catalog.name_of(parent) != b"__pycache__" and is_code(catalog, entry)


def is_in_packages(path: bytes) -> bool:
    return not set(path.split(b"/")).isdisjoint(INSTALLED_INTO)


def package_directories(survey: Survey, listed: Indices) -> list[int]:
    lengths = survey.entries["name_length"][listed]
    alike = listed[np.isin(lengths, list(map(len, INSTALLED_INTO)))].tolist()
    return [entry for entry in alike if survey.name_of(entry) in INSTALLED_INTO]


def code_in_use(catalog: Catalog) -> list[int]:
    """Returns the entries that this node's programs have opened or loaded."""
    used = np.flatnonzero(catalog.uses != 0)
    used = used[catalog.entries["flags"][used] & Flag.UNCACHED == 0]
    parents = catalog.entries["parent"][used]
    directories = np.unique(parents)[:MOST_DIRECTORIES].tolist()
    is_wanted = np.isin(parents, [each for each in directories if is_code(catalog, each)])
    entries: list[int] = used[is_wanted | (catalog.uses[used] & Use.LOADED != 0)].tolist()
    return entries
