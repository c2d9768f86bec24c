"""A cache that a release wrote must open in every later one.

store-N.json is such a cache, file by file, since git keeps neither modes nor times. store-1.json is
what commit 4597f00 writes, and store-2.json what 29c2036 does. Never regenerate one: a new
format gets a new file beside them.
"""

import json
import os
from pathlib import Path

import pytest
from catalogs import catalog_with, survey_of_the_stored_dataset

from milkweed.abi.layout import STORE_FORMAT
from milkweed.abi.settings import Tier
from milkweed.store import Copies, OpenTier
from milkweed.store.inventory import holdings

STORED = {0: b"", 2: b"chunk", 4: b"forty bytes, more than a checksum block."}  # by piece


def open_store(folder, ino=7):
    (folder / "catalog").unlink(missing_ok=True)
    catalog = catalog_with(survey_of_the_stored_dataset(ino), folder / "catalog")
    tier = OpenTier(Tier(folder / "tier", 1 << 20), "0" * 16, ["/data"])
    copies, pieces = Copies([tier], catalog, print), range(len(catalog.pieces))
    copies.find_copies(pieces)
    copies.reserved[: len(catalog.units)] = 1
    copies.fit_reservations(pieces)
    tier.drop_outdated()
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
