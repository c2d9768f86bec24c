"""A cache that a release wrote must open in every later one.

store-1.json is such a cache, file by file, since git keeps neither modes nor times. Never regenerate
it: a new format gets a new file beside it.
"""

import json
import os
import stat
from pathlib import Path

from milkweed.abi.layout import CHUNK_SIZE, Flag, Session
from milkweed.abi.settings import Tier
from milkweed.catalog.build import write_catalog
from milkweed.catalog.mapped import Catalog
from milkweed.sources.folder import Folder
from milkweed.sources.tree import Tree
from milkweed.store.copies import Copies
from milkweed.store.inventory import holdings
from milkweed.store.tier import OpenTier

SIZES = {"empty": 0, "huge": CHUNK_SIZE + 5, "small": 40}
STORED = {0: b"", 2: b"chunk", 4: b"forty bytes, more than a checksum block."}  # by piece


def open_store(folder):
    """The dataset is made up, since a copy's name depends on a ctime, which cannot be set."""
    tree = Tree()
    for path, names, mode in [(b"/", ["data"], stat.S_IFDIR), (b"/data", SIZES, stat.S_IFREG)]:
        tree.listed[path] = made = Folder.of_names("\0".join([*names, ""]).encode())
        fields = {
            "mode": mode | 0o644,
            "flags": Flag.KNOWN,
            "mtime": 10**18 + 1,
            "ctime": 10**18 + 2,
        }
        for field, value in {**fields, "size": [SIZES.get(name, 0) for name in names]}.items():
            made.entries[field] = value
    write_catalog(tree, folder / "catalog", 0)
    catalog = Catalog(folder / "catalog", Session())
    catalog.map_tables(folder / "tables")
    tier = OpenTier(Tier(folder / "tier", 1 << 20), "0" * 16, ["/data"])
    return Copies([tier], catalog, bytearray(len(catalog.units)), print)


def test_format_1_opens_whole(tmp_path):
    home = tmp_path / "tier" / f"milkweed-{os.geteuid()}"
    home.mkdir(mode=0o700, parents=True)
    for name, (mode, mtime, content) in json.loads(
        Path(__file__).with_name("store-1.json").read_text()
    ).items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_bytes(bytes.fromhex(content))
        (home / name).chmod(mode)
        os.utime(home / name, ns=(mtime, mtime))
    assert [(held.datasets, held.copies) for held in holdings([tmp_path / "tier"])] == [
        (["/data"], 3)
    ]
    copies = open_store(tmp_path)
    assert {piece: os.read(copies.open(piece).descriptor, 99) for piece in STORED} == STORED
