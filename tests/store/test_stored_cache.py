"""A cache that a release wrote must open in every later one.

store-N.json is such a cache, file by file, since git keeps neither modes nor times. store-1.json is
what commit 4597f00 writes. Never regenerate one: a new format gets a new file beside them.
"""

import json
import os
import stat
from pathlib import Path

import pytest

from milkweed.abi.layout import CHUNK_SIZE, STORE_FORMAT, Flag, Session
from milkweed.abi.settings import Tier
from milkweed.catalog import Catalog, write_catalog
from milkweed.sources.folder import Folder
from milkweed.sources.tree import Tree
from milkweed.store import Copies, OpenTier
from milkweed.store.inventory import holdings

SIZES = {"empty": 0, "huge": CHUNK_SIZE + 5, "small": 40}
STORED = {0: b"", 2: b"chunk", 4: b"forty bytes, more than a checksum block."}  # by piece
TIMES = {"mtime": 10**18 + 1, "ctime": 10**18 + 2}


def open_store(folder, ino=7):
    """The dataset is made up, since a copy's name depends on a ctime, which cannot be set."""
    tree = Tree()
    for path, names, mode in [(b"/", ["data"], stat.S_IFDIR), (b"/data", SIZES, stat.S_IFREG)]:
        tree.listed[path] = made = Folder.of_names("\0".join([*names, ""]).encode())
        fields = {"mode": mode | 0o644, "flags": Flag.KNOWN, "ino": ino, **TIMES}
        for field, value in {**fields, "size": [SIZES.get(name, 0) for name in names]}.items():
            made.entries[field] = value
    for name in ("catalog", "tables"):
        (folder / name).unlink(missing_ok=True)
    write_catalog(tree, folder / "catalog", 0)
    catalog = Catalog(folder / "catalog", Session())
    catalog.map_tables(folder / "tables")
    tier = OpenTier(Tier(folder / "tier", 1 << 20), "0" * 16, ["/data"])
    copies = Copies([tier], catalog, bytearray([1] * len(catalog.units)), print)
    copies.tiers_at_hand()
    copies.fit_reservations()
    tier.directory.unlock()
    return copies


def unpack(folder, version):
    home = folder / "tier" / f"milkweed-{os.geteuid()}"
    home.mkdir(mode=0o700, parents=True)
    stored = json.loads(Path(__file__).with_name(f"store-{version}.json").read_text())
    for name, (mode, mtime, content) in stored.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_bytes(bytes.fromhex(content))
        (home / name).chmod(mode)
        os.utime(home / name, ns=(mtime, mtime))
    return home


def contents(copies):
    opened = {piece: copies.open(piece) for piece in STORED}
    return {piece: os.read(copy.descriptor, 99) for piece, copy in opened.items() if copy}


@pytest.mark.parametrize("version", range(1, STORE_FORMAT + 1))
def test_every_format_opens_whole(tmp_path, version):
    home = unpack(tmp_path, version)
    held = [(each.datasets, each.copies) for each in holdings([tmp_path / "tier"])]
    assert held == [(["/data"], 3)]
    for _job in range(2):
        assert contents(open_store(tmp_path)) == STORED
    assert os.listdir(home) == [f"store{STORE_FORMAT}-{'0' * 16}-0"]


def test_a_file_with_another_inode_is_another_file(tmp_path):
    unpack(tmp_path, STORE_FORMAT)
    assert contents(open_store(tmp_path, ino=8)) == {}
