"""The job's snapshot of its datasets, cut into units and mapped as a file. Knows no kind of source."""

from milkweed.catalog.build import COARSE_TICK, FINE_TICK, write_catalog
from milkweed.catalog.environments import code_in_use, is_code
from milkweed.catalog.kept import KeptCatalog, forget_catalogs
from milkweed.catalog.local_view import (
    describe_mounts,
    hold_mounts,
    make_virtual_directories,
)
from milkweed.catalog.mapped import Catalog
from milkweed.catalog.same_files import sees_the_same_files
from milkweed.catalog.units import cost_of, cut
from milkweed.catalog.weights import (
    HEAD_SIZE,
    Weights,
    is_weights_by_content,
    is_weights_by_name,
)

__all__ = [
    "COARSE_TICK",
    "FINE_TICK",
    "HEAD_SIZE",
    "Catalog",
    "KeptCatalog",
    "Weights",
    "code_in_use",
    "cost_of",
    "cut",
    "describe_mounts",
    "forget_catalogs",
    "hold_mounts",
    "is_code",
    "is_weights_by_content",
    "is_weights_by_name",
    "make_virtual_directories",
    "sees_the_same_files",
    "write_catalog",
]
