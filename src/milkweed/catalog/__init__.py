"""The job's snapshot of its datasets, cut into units and mapped as a file. Knows no kind of source."""

from milkweed.catalog.build import write_catalog
from milkweed.catalog.local_view import (
    describe_mounts,
    hold_mounts,
    make_virtual_directories,
)
from milkweed.catalog.mapped import Catalog
from milkweed.catalog.same_files import sees_the_same_files
from milkweed.catalog.units import cost_of, cut

__all__ = [
    "Catalog",
    "cost_of",
    "cut",
    "describe_mounts",
    "hold_mounts",
    "make_virtual_directories",
    "sees_the_same_files",
    "write_catalog",
]
