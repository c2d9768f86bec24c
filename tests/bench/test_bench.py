import re

import pytest
from testbed import finish_all, opens_in

from milkweed.bench import timers
from milkweed.bench.prediction import PEER_DISK, SOURCE, Survey


def test_two_nodes_measure_every_place_and_leave_nothing(cluster, shards):
    pool = ["--pool", cluster.folder / "pool", "--nodes", 2, "--listen", "127.0.0.1"]
    nodes = [
        cluster.milkweed("bench", "--cache", f"{cluster.cache(n)}:1G", *pool, shards)
        for n in (0, 1)
    ]
    silent, table = sorted(finish_all(nodes))
    assert not silent and table.startswith("24 files, 24 MiB; 2 nodes with 2 GiB of cache")
    assert re.findall(r"^(source|tier|a peer's \w+)", table, re.M) == [
        "source",
        "tier",
        "a peer's disk",
        "a peer's memory",
    ]
    assert table.count("256 KiB ") == 4 and "without milkweed" in table
    source = table[table.index("source") : table.index("tier")]
    assert re.findall(r"^ +(\d+ .iB)", source, re.M) == ["256 KiB", "1 MiB"]  # no file is larger
    assert table.count("100 MiB ") == 3
    assert [path.name for path in cluster.folder.iterdir()] == ["shards"]


def test_only_the_chosen_files_are_timed(cluster):
    data = cluster.folder / "data"
    for name in ("train/a.bin", "train/notes.txt", "train/old/b.bin", "test/c.bin"):
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        (data / name).write_bytes(bytes(4 << 20))
    chosen = ["--include", "train/**/*.bin", "--exclude", "old"]
    with opens_in(data) as opens:
        table = cluster.milkweed("bench", "--cache", cluster.cache(), *chosen, data).finish()
    assert table.startswith("1 files, 4 MiB")
    assert [name.rstrip(b"\0") for _, name in opens] == [b"a.bin"]


def test_an_empty_dataset_is_a_clear_error(cluster):
    (empty := cluster.folder / "empty").mkdir()
    node = cluster.milkweed("bench", "--cache", cluster.cache(), empty)
    assert (node.popen.wait(60), node.stderr) == (
        125,
        f"milkweed: found no file to read in {empty}\n",
    )


def test_a_size_that_takes_too_many_files_is_given_up_and_not_guessed(monkeypatch):
    monkeypatch.setattr(timers, "SECONDS_A_SIZE", 0)
    served = []
    timer = timers.source_timer([lambda size: served.append(size) or 10], "data", 0, 1, needed=30)
    timer(30)
    assert served == [30, 20, 10]
    with pytest.raises(timers.TooSlowError):
        timer(40)


def test_the_prediction_weighs_each_place_by_what_it_holds():
    found = Survey(files=100, bytes=1000, capacities=[250, 500], tiers={"tier": 250})
    found.seconds = {SOURCE: {10: 8.0}, "tier": {10: 1.0}, PEER_DISK: {10: 2.0}}
    files_a_node, on_node, on_peer, at_source = 50, 0.25, 0.5, 0.25
    seconds_a_file = on_node * 1.0 + on_peer * 2.0 + at_source * 8.0
    assert found.epoch_seconds(cached=False) == files_a_node * 8.0
    assert found.epoch_seconds(cached=True) == pytest.approx(files_a_node * seconds_a_file)
