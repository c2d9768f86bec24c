"""The same path is not always the same file."""

import os

import pytest
from testbed import MIB, close_all, patching_the_agent

from milkweed.abi.layout import NO_ENTRY, Flag, Session
from milkweed.abi.settings import Dataset
from milkweed.catalog import Catalog, sees_the_same_files, write_catalog
from milkweed.sources import Filter
from milkweed.sources.combined import Sources
from milkweed.sources.tree import Tree


def plant(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)


def scanned(root, change=lambda tree: None):
    tree = Tree()
    warnings = Sources([Dataset(root)]).list(tree, Filter([], []))
    change(tree)
    write_catalog(tree, root.with_name("catalog"), 1 << 30)
    return Catalog(root.with_name("catalog"), Session()), warnings


@pytest.mark.parametrize("covered", ["two", "one/sub", "one/sub/x"])
@pytest.mark.parametrize("leader", [0, 1])
def test_a_part_of_the_data_differs_between_nodes(cluster, unshared, covered, leader):
    files = {f"one/{n}": "same" for n in range(9)} | {"one/sub/x": "here", "two/x": "here"}
    plant(root := cluster.folder, files | {"other/x": "else"})
    cover = root / ("other/x" if covered.endswith("x") else "other")
    bind = ["sh", "-c", f'mount --bind {cover} {root / covered} && exec "$@"', "-"]
    late = patching_the_agent(cluster, "    time.sleep(1)")
    nodes = [
        cluster.puppet(
            root / "one", node, 2, options=[root / "two"], before=[*unshared, *bind * node],
            env={} if node == leader else late,
        )
        for node in range(2)
    ]  # fmt: skip
    path = root / covered.removesuffix("/x") / "x"
    assert [node(f"read({str(path)!r})") for node in nodes] == ["here", "else"]
    close_all(nodes)


def test_files_that_differ_only_in_their_inodes_are_other_files(tmp_path):
    plant(root := tmp_path / "data", {"a": "alpha", "b": "bravo"})

    def renumber(tree):
        tree.listed[os.fsencode(root)].entries["ino"] += 1000

    datasets = [Dataset(root)]
    assert sees_the_same_files(scanned(root)[0], datasets, Sources(datasets))
    assert not sees_the_same_files(scanned(root, renumber)[0], datasets, Sources(datasets))


def test_the_catalog_does_not_follow_a_sparse_files_size(tmp_path):
    plant(root := tmp_path / "data", dict.fromkeys(["modest", "vast", "vaster"], "x"))
    for name, size in {"modest": 300 * MIB, "vast": 2 << 40, "vaster": 8 << 40}.items():
        os.truncate(root / name, size)
    catalog, [warning] = scanned(root)
    assert len(catalog.pieces) == 76 and "2 of them go uncached" in warning and "vaster" in warning
    entry, _ = catalog.find(os.fsencode(root / "vast"))
    assert entry != NO_ENTRY and not catalog.entries["flags"][entry] & Flag.KNOWN
