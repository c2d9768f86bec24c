"""One node's mount hangs, or would be unmounted."""

import subprocess
from pathlib import Path

from testbed import close_all, preloading_in_the_agent, reads_in, wait_until


def test_a_holder_whose_mount_hangs_is_passed_over_until_it_works_again(cluster, shards):
    flag, code = cluster.folder / "hang", Path(__file__).with_name("hanging_mount.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", f"{flag}.so", code], check=True)
    env = preloading_in_the_agent(cluster, f"{flag}.so") | {"HANG_FLAG": str(flag)}
    holder, reader = cluster.puppet(shards, 0, 2, env=env), cluster.puppet(shards, 1, 2, "0")
    holder("await_cache()")
    flag.touch()
    assert reader("epoch()") == 24
    log = cluster.folder / "log-1"
    assert log.read_text().count("lost node") == 1 and "is back" not in log.read_text()
    flag.unlink()
    wait_until(lambda: "is back" in log.read_text(), "the return")
    holder("epoch()")
    with reads_in(shards) as reads:
        assert reader("epoch()") == 24
    assert not reads
    close_all([holder, reader])


def test_the_source_counts_as_in_use_while_only_the_cache_is_read(cluster, shards, unshared):
    """An automounter unmounts whatever is not."""
    (point := cluster.folder / "mounted").mkdir()
    bind = ["sh", "-c", f'mount --bind {shards} {point} && exec "$@"', "-"]
    puppet = cluster.puppet(point, before=[*unshared, *bind])
    assert puppet("epoch()") == 24
    unmount = "import ctypes; libc = ctypes.CDLL(None, use_errno=True); libc.umount(D.encode())"
    assert puppet(unmount) == -1
    assert puppet("os.strerror(ctypes.get_errno())") == "Device or resource busy"
