"""One summary for the job, and one --stats file."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from testbed import (
    MIB,
    close_all,
    finish_all,
    patching_the_agent,
    pause,
    python,
    wait_until,
    workload,
    write_checked,
)

from milkweed.abi.layout import Bypass, Counter, Unseen
from milkweed.abi.node_stats import NodeStats, Outcome
from milkweed.base.mounts import Mount
from milkweed.base.sizes import parse_size
from milkweed.config.host import shared_directory
from milkweed.run.summary import BYPASSES, UNSEEN, summary


def printed_by(nodes):
    [text] = [node.stderr for node in nodes if node.stderr]
    return text


def alone(cluster, dataset, command, **more):
    node = cluster.node(dataset, command, **more)
    node.finish()
    return node.stderr


def test_one_node_speaks_for_the_job(cluster, shards):
    finish_all(job := cluster.job(shards, 3, "12M", "--epochs", 2))
    headline, details = printed_by(job).splitlines()
    # Each node's own memory could have served its second epoch.
    assert headline == (
        "milkweed: spared the source at least 66% on 3 nodes: "
        "of 144 MiB read, 24 MiB came from the source"
    )
    assert re.fullmatch(
        r"milkweed: answered \d+ metadata calls without the source, and made \d+ of its own there "
        rf"to list, check and copy; most was read under '{shards}\S*' \(\d+ MiB\)",
        details,
    )


def test_a_quiet_job_prints_nothing(cluster, shards):
    assert alone(cluster, shards, workload(shards), options=["--quiet"]) == ""


def test_nodes_that_end_one_after_another_pass_their_tallies_on(cluster, shards):
    puppets = cluster.puppets(shards, 3, options=["--linger", 0])
    for puppet in puppets:
        puppet("epoch()")
    for puppet in puppets:
        close_all([puppet])
    assert "66% on 3 nodes: of 72 MiB read" in printed_by([each.process for each in puppets])
    assert puppets[-1].process.stderr


def test_a_killed_node_makes_the_figures_a_bound(cluster, shards):
    first, second = cluster.puppets(shards, 2)
    first("epoch()"), second("epoch()")
    pause(first.process.agent())  # or it might see its command die, and hand its tally on
    first.process.signal_all()
    close_all([second])
    assert "on 2 nodes" in second.process.stderr
    assert "may have served more: this is not counting 1 lost node" in second.process.stderr


def test_a_pool_that_is_too_small_says_by_how_much(cluster, shards):
    finish_all(job := cluster.job(shards, 2, "5M", "--epochs", 2))
    [lacking] = re.findall(r"the pool is about (.*) too small, with 10 MiB", printed_by(job))
    assert 14 * MIB <= parse_size(lacking) <= 17 * MIB


def test_files_opened_for_writing_are_named_and_sized(cluster, shards):
    path = next(shards.rglob("*.bin"))
    text = alone(cluster, shards, python("import sys; open(sys.argv[1], 'r+b').read()", path))
    assert "0 B came from the source, and up to 1 MiB more that was not cached" in text
    assert f"opened for writing (1 MiB), such as '{path}': pass mode='r'" in text


@pytest.mark.parametrize("name", ["data.lock", "LOCK", "lock.mdb", "empty"])
def test_a_lock_file_is_no_reason_for_a_tip(cluster, shards, name):
    (shards / name).write_bytes(b"" if name == "empty" else b"1234")
    code = """
        import glob, sys
        open(sys.argv[1], 'r+').close(), open(sys.argv[1]).read()
        open(glob.glob(sys.argv[2] + '/*/*.bin')[0], 'rb').read()
    """
    assert len(alone(cluster, shards, python(code, shards / name, shards)).splitlines()) == 2


def test_a_mapped_file_that_has_no_copy_is_named_and_sized(cluster, tmp_path):
    path = write_checked(tmp_path / "data", "tokens", bytes(20 * MIB))
    code = "import mmap, sys; mmap.mmap((f := open(sys.argv[1])).fileno(), 0, prot=1)[::4096]"
    text = alone(cluster, path.parent, python(code, path), size="8M")
    assert "up to 20 MiB more that was not cached" in text
    assert f"mapped, or read through stdio (20 MiB), such as '{path}'" in text


@pytest.mark.parametrize("ending", ["", "ctypes.CDLL('libm.so.6'); os._exit(0)"])
def test_libraries_that_no_auditor_serves_are_named_and_counted_once_a_node(
    cluster, shards, ending
):
    library = shards / "library.so"
    subprocess.run(["cc", "-shared", "-xc", "/dev/null", "-o", library], check=True)
    code = f"import ctypes, os, sys; ctypes.CDLL(sys.argv[1]); {ending}"
    twice = ["sh", "-c", 'unset LD_AUDIT; "$@" && "$@"', "-", *python(code, library)]
    assert "shared libraries (" in (text := alone(cluster, shards, twice)) and str(library) in text
    assert cluster.stats()["bypassed_library"] == 1
    assert cluster.stats()["bytes_bypassed"] == library.stat().st_size


def test_a_program_in_the_dataset_is_counted(cluster, shards):
    program = shutil.copy("/bin/true", shards)
    assert f"such as '{program}'" in alone(cluster, shards, [program])


def test_it_says_if_no_read_was_seen(cluster, shards):
    command = ["env", "-i", "/bin/cat", next(shards.rglob("*.bin"))]
    text = alone(cluster, shards, command)
    assert "no read was seen" in text and "not counting what was not seen" in text


@pytest.mark.parametrize("lost", [0, 1])
def test_the_share_is_called_a_bound_only_if_all_was_counted(lost):
    counters = {each.name.lower(): 0 for each in Counter}
    counters |= {"bytes_read": 8, "bytes_from_source": 1, "bytes_bypassed": 2}
    tally = NodeStats(1, "a", counters, {}, {}, {}, 0, None, surely_needed=8)
    headline = summary(Outcome([tally], lost_nodes=lost), False)[0]
    assert "70%" in headline and ("at least 70%" in headline) == (not lost)


def test_whatever_went_wrong_fits_four_lines():
    counters = {each.name.lower(): 1 for each in Counter}
    sizes = {why.name: MIB << why for why in Bypass}
    unseen = {way.name: f"program-{way}" for way in Unseen}
    lines = summary(Outcome([NodeStats(1, "a", counters, sizes, {}, unseen, 0, None)]), True)
    assert len(lines) == 4 and "replaced LD_PRELOAD" in lines[2]
    names = [*unseen.values(), *(what for what, _ in BYPASSES.values()), "too small"]
    assert [name for name in names if name not in "".join(lines)] == []
    assert set(UNSEEN) == set(Unseen) and {*BYPASSES, Bypass.POOL_FULL} == set(Bypass)


@pytest.mark.parametrize("early", [False, True])
def test_a_stats_file_that_all_nodes_name_loses_none(cluster, shards, early):
    path = cluster.folder / "all.json"
    puppets = cluster.puppets(shards, 3, options=["--stats", path, "--linger", 0 if early else 30])
    for count, puppet in enumerate(puppets):
        puppet(f"epoch(slice({count + 1}))")
    close_all(puppets[:early])
    close_all(puppets)
    stats = json.loads(path.read_text())
    assert (stats["bytes_read"], stats["bytes_from_source"]) == (6 * MIB, 3 * MIB)
    assert sorted(node["counters"]["bytes_read"] // MIB for node in stats["nodes"]) == [1, 2, 3]


def test_so_does_one_for_prometheus(cluster, shards, unshared):
    path = cluster.folder / "all.prom"
    named = [*unshared, "--uts", "sh", "-c", 'hostname "$0" && exec "$@"']
    puppets = [
        cluster.puppet(shards, n, 2, "1G", ["--stats", path], [*named, f"node{n}"])
        for n in range(2)
    ]
    for puppet in puppets:
        puppet("await_cache(), epoch()")
    wait_until(path.exists, "a first refresh")
    close_all(puppets)
    found = re.findall(r'milkweed_bytes_read_total{node="(\w+)".*} (\d+)', path.read_text())
    assert found == [("node0", str(24 * MIB)), ("node1", str(24 * MIB))]


def test_a_node_that_tidies_up_does_not_take_itself_for_out_of_touch(cluster, shards):
    slow = """
        from milkweed.agent.joining import Joining
        Joining.tidy = lambda _: time.sleep(1.2)
    """
    puppets = cluster.puppets(shards, 2, env=patching_the_agent(cluster, slow))
    close_all(puppets)
    assert not any("out of touch" in each.process.stderr for each in puppets)


@pytest.mark.parametrize("kind", ["nfs", "virtiofs", "fuse.gcsfuse", "ext4", "tmpfs"])
def test_a_stats_file_counts_as_shared_unless_it_is_surely_local(tmp_path, monkeypatch, kind):
    mounts = [Mount(Path("/"), kind, "0:1", True)]
    monkeypatch.setattr(shared_directory, "read_mounts", lambda: mounts)
    machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    name = shared_directory.name_across_nodes(tmp_path / "stats.json")
    assert (machine in name) == (kind in ("ext4", "tmpfs"))
