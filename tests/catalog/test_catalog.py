import ctypes
import os
import random
import stat

import numpy as np
import pytest
from catalogs import catalog_of, survey_of
from hypothesis import given
from hypothesis import strategies as st
from testbed import MIB, make_dataset

from milkweed.abi import pump
from milkweed.abi.layout import CHUNK_SIZE, SCRATCH_TABLES, Flag
from milkweed.catalog import Survey
from milkweed.catalog.tables import COUNTED_BY
from milkweed.catalog.units import cost_of, cut
from milkweed.errors import CannotCacheError
from milkweed.sources.filters import Filter
from milkweed.sources.folder import known_as


def test_every_file_is_found_by_its_path(small_files, tmp_path):
    catalog = catalog_of(small_files, tmp_path / "catalog")
    for path in small_files.rglob("*"):
        entry = catalog.find(os.fsencode(path.resolve()))
        assert catalog.path_of(entry) == os.fsencode(path.resolve())
        assert catalog.entries["ino"][entry] == path.stat().st_ino
    assert catalog.find(os.fsencode(small_files / "missing")) is None
    assert np.count_nonzero(known_as(catalog.entries, stat.S_IFREG)) == len(catalog.pieces) == 600


def test_a_file_costs_under_190_bytes_tables_included(tmp_path):
    catalog = catalog_of(
        make_dataset(tmp_path / "data", 4000, 16, per_folder=1000), tmp_path / "catalog"
    )
    tables = catalog.tables
    cells = tables.whole("cells")[: tables.extent.cell_count]
    rows = sum(tables.in_use(name).nbytes for name in COUNTED_BY)
    assert (rows + cells.nbytes) / 4000 + SCRATCH_TABLES < 190


def test_the_pump_takes_the_room_that_a_unit_is_promised(tmp_path):
    (root := tmp_path / "data").mkdir()
    for size in (0, 1, 4096, 4097, MIB - 1, MIB, MIB + 1):
        (root / str(size)).write_bytes(bytes(size))
    catalog = catalog_of(root, tmp_path / "catalog")
    for unit, promised in enumerate(catalog.units["cost"]):
        assert sum(pump.cost_of_copy(catalog.view, p) for p in catalog.pieces_of(unit)) == promised


def test_a_copy_within_a_coarse_tick_of_a_change_does_not_last(shards, tmp_path):
    def with_whole_seconds(tree):
        [folder] = (f for path, f in tree.listed.items() if path.endswith(b"class-000"))
        now = tree.started_ns // 10**9 * 10**9
        folder.entries["ctime"] = now - 10**10
        folder.entries["ctime"][np.flatnonzero(known_as(folder.entries, stat.S_IFREG))[:5]] = now

    catalog = catalog_of(shards, tmp_path / "catalog", with_whole_seconds)
    assert sum(bool(catalog.flags_of(piece) & Flag.FRESH) for piece in range(24)) == 5


def test_a_damaged_survey_is_refused(shards):
    content = bytes(survey_of(shards).content)
    assert len(Survey(memoryview(content)).entries) > 24
    flipped = content[:500] + bytes([content[500] ^ 1]) + content[501:]
    for damaged in (content[:-1], content[:10], b"", flipped):
        with pytest.raises(CannotCacheError):
            Survey(memoryview(damaged))


@given(
    st.lists(st.sampled_from([0, 1, 5000, MIB - 1, MIB, 8 * MIB, 30 * MIB + 1]), max_size=60),
    st.sampled_from([0, MIB, 20 * MIB, 1 << 40]),
)
def test_units_tile_the_pieces_and_keep_directories_apart(sizes, largest_tier):
    sizes, directories = np.array(sizes, np.uint64), np.arange(len(sizes)) // 20
    hashes = np.random.default_rng(0).integers(1 << 62, size=len(sizes), dtype=np.uint64)
    pieces, units, _, chunked = cut(sizes, directories, hashes, largest_tier)
    assert units["count"].sum() == len(pieces)
    assert (sizes[~chunked] <= max(largest_tier, CHUNK_SIZE)).all()
    for cost, first, count in units[["cost", "first", "count"]].tolist():
        files = pieces["entry"][first : first + count]
        assert len(set(directories[files])) == 1
        if count > 1:
            assert (sizes[files] < MIB).all() and cost == sum(map(cost_of, sizes[files].tolist()))


def test_a_new_file_disturbs_one_run():
    hashes = np.random.default_rng(0).integers(1 << 62, size=10_001, dtype=np.uint64)

    def runs(hashes):
        sizes = np.full(len(hashes), 100_000)
        units = cut(sizes, np.zeros(len(hashes)), hashes, 1 << 40).units
        return {
            tuple(hashes[first : first + count])
            for first, count in units[["first", "count"]].tolist()
        }

    assert len(runs(np.delete(hashes, 100)) - runs(hashes)) <= 3 < len(runs(hashes)) // 10


@pytest.mark.parametrize(
    ("glob", "path", "matches"),
    [
        ("*.jpg", "a/b/c.jpg", True),
        ("train", "x/train/a", True),
        ("/train", "x/train/a", False),
        ("train/*.jpg", "train/deep/a.jpg", False),
        ("train/**/*.jpg", "train/a.jpg", True),
        ("./train/", "train/a", True),
        ("a?[0-9]", "ab1", True),
    ],
)
def test_globs(glob, path, matches):
    *directory, name = path.split("/")
    arguments = tuple(directory), [name.encode()], [False]
    assert Filter([glob], []).choose(*arguments) == [matches]
    assert Filter([], [glob]).choose(*arguments) == [not matches]


def test_the_checksum_is_four_lanes_of_crc32c_and_sees_every_bit():
    def crc(value, word):
        for bit in range(64):
            value = value >> 1 ^ (0x82F63B78 if (value ^ word >> bit) & 1 else 0)
        return value

    def mix(state, word):
        state = (state ^ word) * 0x9E3779B97F4A7C15 % 2**64
        state = (state ^ state >> 32) * 0xD6E8FEB86659FD93 % 2**64
        return state ^ state >> 29

    def checksum(content):
        return pump.checksum_of(ctypes.create_string_buffer(content), len(content))

    content, lanes = random.Random(0).randbytes(100), [0] * 4
    for index, word in enumerate(np.frombuffer(content + bytes(28), "<u8").tolist()):
        lanes[index % 4] = crc(lanes[index % 4], word)
    expected = mix(1, 100)
    for lane in lanes:
        expected = mix(expected, lane)
    assert checksum(content) == expected
    flipped = ((int.from_bytes(content) ^ 1 << bit).to_bytes(100) for bit in range(800))
    assert len({expected, checksum(content + b"\0"), *map(checksum, flipped)}) == 802
