"""The names that a node knows, cut into units and mapped as a file. Knows no kind of source."""

from milkweed.catalog.build import make_survey
from milkweed.catalog.environments import code_in_use, is_in_packages, is_seldom_read
from milkweed.catalog.kept import KeptCatalog, forget_catalogs, is_listing_unchanged, listing_of
from milkweed.catalog.local_view import LocalView
from milkweed.catalog.mapped import Catalog, Growth
from milkweed.catalog.snapshot import Snapshot, load_snapshot
from milkweed.catalog.survey import Survey
from milkweed.catalog.units import cost_of, cut
from milkweed.catalog.weights import HEAD_SIZE, Weights, is_weights_by_content

__all__ = [
    "HEAD_SIZE",
    "Catalog",
    "Growth",
    "KeptCatalog",
    "LocalView",
    "Snapshot",
    "Survey",
    "Weights",
    "code_in_use",
    "cost_of",
    "cut",
    "forget_catalogs",
    "is_in_packages",
    "is_listing_unchanged",
    "is_seldom_read",
    "is_weights_by_content",
    "listing_of",
    "load_snapshot",
    "make_survey",
]
