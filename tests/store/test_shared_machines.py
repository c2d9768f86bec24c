"""What one job leaves in a tier must not get in the way of the next, or of another user's."""

import os
import stat
import time

import pytest
from source_reads import files_read_in
from testbed import python, workload

from milkweed.base.files import make_private, publish


@pytest.mark.parametrize(("above", "made"), [(0o1777, 0o1777), (0o775, 0o1775), (0o700, 0o700)])
def test_a_new_tier_directory_is_as_open_as_its_parent(cluster, shards, above, made):
    (disk := cluster.folder / "disk").mkdir()
    disk.chmod(above)
    cluster.milkweed("run", "--cache", disk / "a/b", shards, "--", *workload(shards)).finish()
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (disk / "a", disk / "a/b")]
    assert modes == [made, made]
    assert stat.S_IMODE(make_private(disk / "a/b").stat().st_mode) == 0o700


def test_empty_directories_do_not_pile_up(cluster, shards):
    [killed] = cluster.puppets(shards, 1, options=["--exclude", "one"])
    killed.process.signal_all()
    for glob in ("two", "three"):
        cluster.node(shards, ["ls", shards], options=["--exclude", glob]).finish()
    assert not list(cluster.cache().glob("*/store*"))


def test_a_swollen_ledger_costs_no_memory_and_no_copy(cluster, shards):
    time.sleep(0.1)  # or the files are too new for their copies to outlive the job
    cluster.node(shards, workload(shards)).finish()
    [ledger] = cluster.cache().glob("*/store*/ledger")
    records = ledger.read_bytes()
    with ledger.open("wb") as file:
        file.write(records[:64] * 1_000_000)
        file.seek(1 << 40)
        file.write(records)
    with files_read_in(shards) as read:
        puppet = cluster.puppet(shards)
        assert puppet("epoch()") == 24
    assert not read and ledger.stat().st_size == len(records)
    with open(f"/proc/{puppet.process.agent()}/status") as status:
        assert int(status.read().split("VmHWM:")[1].split()[0]) < 100_000


def test_only_the_first_writer_publishes_unless_told_to_replace(tmp_path):
    path = tmp_path / "file"
    assert [publish(path, content, replace=False) for content in (b"1", b"2")] == [True, False]
    assert path.read_bytes() == b"1"
    assert publish(path, b"3") and path.read_bytes() == b"3"
    assert os.listdir(tmp_path) == ["file"]


def test_users_who_are_each_root_in_a_container_have_names_of_their_own(cluster, shards):
    """There are only four names for one number."""
    if os.geteuid():
        pytest.skip("playing other users takes root")
    code = """
        import ctypes, os, sys
        from pathlib import Path
        from milkweed.base.files import make_private
        user, libc = int(sys.argv[1]), ctypes.CDLL(None)
        os.chdir(sys.argv[2]), os.setgid(user), os.setuid(user)
        assert libc.prctl(4, 1, 0, 0, 0) == libc.unshare(0x10000000) == 0  # dumpable; new users
        root = f"0 {user} 1"
        for name, text in {"uid_map": root, "setgroups": "deny", "gid_map": root}.items():
            Path("/proc/self", name).write_text(text)
        print(os.geteuid(), make_private(Path()))
    """
    cluster.cache().mkdir(), cluster.cache().chmod(0o1777)
    for user in range(2001, 2007):
        assert cluster.start(python(code, user, cluster.cache())).finish() == f"0 milkweed-{user}"
