"""Catalogs that a test makes without an agent."""

import os

from milkweed.abi.layout import Session
from milkweed.abi.settings import Dataset
from milkweed.catalog import Catalog, make_survey
from milkweed.sources import Filter
from milkweed.sources.combined import Sources
from milkweed.sources.tree import Tree


def survey_of(root, change=lambda tree: None, largest_tier=1 << 30):
    tree = Tree()
    Sources([Dataset(root)]).scanner(tree, Filter([], [])).scan([os.fsencode(root)])
    change(tree)
    return make_survey(tree, largest_tier)


def empty_catalog(path):
    session = Session()
    session.trust.moment = 1
    return Catalog(path, session)


def catalog_of(root, path, change=lambda tree: None):
    catalog = empty_catalog(path)
    catalog.add(survey := survey_of(root, change), survey.scanned_at)
    catalog.index_growth()
    return catalog
