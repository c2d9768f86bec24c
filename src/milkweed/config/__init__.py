"""From flags, variables, files and the launcher to Settings."""

from milkweed.config.datasets import lies_within, made_absolute, parse_datasets, split_dataset
from milkweed.config.given import Flags, Given
from milkweed.config.options import OPTIONS, Option, parse_age, parse_directory
from milkweed.config.resolution import (
    Resolution,
    directory_for_catalogs,
    is_in_a_job,
    pool_to_ask,
    resolve,
)
from milkweed.config.storage import tier_directories

__all__ = [
    "OPTIONS",
    "Flags",
    "Given",
    "Option",
    "Resolution",
    "directory_for_catalogs",
    "is_in_a_job",
    "lies_within",
    "made_absolute",
    "parse_age",
    "parse_datasets",
    "parse_directory",
    "pool_to_ask",
    "resolve",
    "split_dataset",
    "tier_directories",
    "trace_options",
]
