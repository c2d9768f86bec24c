"""Nothing is served that the source would refuse, even in bulk, where it is not asked."""

import errno
import os
import shutil
import struct
import tempfile
from pathlib import Path

import pytest
from testbed import close_all, opens_in, pad_tree, unshare

NO_CAPABILITIES = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
DROP_CAPABILITIES = """
    import ctypes
    ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)())
"""
OWNER, GROUP = 1234, 4242


@pytest.fixture
def data(cluster):
    (data := cluster.folder / "data" / "sub").mkdir(parents=True)
    for name in ("a", "b", "sub/c"):
        (data.parent / name).write_text(name)
    return pad_tree(data.parent)


def start(cluster, data, **options):
    puppet = cluster.puppet(data, **options)
    puppet("use_padding()")
    return puppet


@pytest.fixture
def anothers(data):
    """Readable by its group."""
    if os.geteuid():
        pytest.skip("only root can give files away")
    for path in (data, *data.rglob("*")):
        os.chown(path, OWNER, GROUP)
        path.chmod(0o755 if path.is_dir() else 0o640)
    return data


@pytest.fixture
def public(data):
    """Outside pytest's directory, which no other user may search. `sub` is for root's group."""
    if os.geteuid():
        pytest.skip("only root can become another user")
    with tempfile.TemporaryDirectory(dir="/tmp") as above:
        copy = shutil.copytree(data, Path(above, "data"))
        copy.parent.chmod(0o755), copy.chmod(0o755), (copy / "sub").chmod(0o750)
        yield copy


def test_a_process_that_drops_its_capabilities_is_refused(cluster, data):
    (data / "a").chmod(0), (data / "sub").chmod(0o600)
    puppet = start(cluster, data, before=unshare())
    puppet("os.symlink(D + '/sub', D + '-link')")
    attempts = ["read('a')", "read('sub/c')", "os.stat(D + '/sub/c').st_size", "read('sub/../b')"]
    attempts += ["read(D + '-link/c')"]
    assert [puppet(each) for each in attempts] == ["a", "sub/c", 5, "b", "sub/c"]
    assert puppet("read('b'), os.access(D + '/a', os.R_OK)") == ["b", True]
    assert puppet(DROP_CAPABILITIES) == 0
    assert [puppet.errno(each) for each in attempts] == ["EACCES"] * 5
    with opens_in(data) as opens:
        assert puppet("read('b'), os.access(D + '/a', os.R_OK, effective_ids=True)") == ["b", False]
    assert not opens
    (data / "sub").chmod(0o700)


def test_neither_a_later_job_nor_a_peer_with_fewer_rights_gets_a_copy(cluster, data):
    (data / "a").chmod(0)
    less = [*unshare(), *NO_CAPABILITIES]
    able, unable = (cluster.puppet(data, n, 2, before=it) for n, it in enumerate((unshare(), less)))
    able("use_padding()"), unable("use_padding()")
    assert (able("read('a')"), unable.errno("read('a')"), unable("read('b')")) == (
        "a",
        "EACCES",
        "b",
    )
    close_all([able, unable])
    assert start(cluster, data, before=less).errno("read('a')") == "EACCES"


def test_a_groups_dataset_is_cached_until_the_group_is_dropped(cluster, anothers):
    puppet = start(cluster, anothers, before=["setpriv", f"--groups={GROUP}"])
    keep_only_setgid = DROP_CAPABILITIES.replace("6)()", "6)(64, 64)")
    assert puppet(keep_only_setgid) == 0
    assert puppet("read('a'), read('b')") == ["a", "b"]  # Both, or one's prefetch may be counted.
    with opens_in(anothers) as opens:
        assert puppet("read('a')") == "a"
    assert not opens
    assert puppet.errno("os.setgroups([]); read('a')") == "EACCES"


def test_an_acl_refuses_what_the_mode_allows(cluster, anothers):
    anybody = 0xFFFF_FFFF
    rules = (1, 6, anybody), (2, 0, 0), (4, 4, anybody), (16, 4, anybody), (32, 0, anybody)
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *rule) for rule in rules)
    try:
        os.setxattr(anothers / "b", "system.posix_acl_access", acl)
    except OSError as error:
        assert error.errno == errno.ENOTSUP
        pytest.skip("this file system has no ACLs")
    assert (anothers / "a").stat().st_mode == (anothers / "b").stat().st_mode
    puppet = start(cluster, anothers, before=["setpriv", f"--groups={GROUP}"])
    assert puppet("read('a'), read('b')") == ["a", "b"]
    puppet(DROP_CAPABILITIES)
    assert (puppet("read('a')"), puppet.errno("read('b')")) == ("a", "EACCES")


@pytest.mark.parametrize(
    "change",
    [
        "os.chmod(D + '/sub', 0o700)",
        "os.fchmod(os.open(D + '/sub', 0), 0o740)",
        "os.chown(D + '/sub', -1, 1)",
        "os.chmod(D + '/..', 0o700)",
        "ctypes.CDLL(None).syscall(FCHMODAT, -100, D.encode(), 0o700)",
    ],
)
def test_a_right_to_search_ends_with_a_change_to_the_directory(cluster, public, change):
    puppet = start(cluster, public)
    number = {"x86_64": 268, "aarch64": 53}[os.uname().machine]
    puppet(f"import ctypes; FCHMODAT = {number}; read('sub/c')")
    look = f"os.seteuid({OWNER}); os.stat(D + '/sub/c').st_size"
    assert puppet(look) == 5
    puppet(f"os.seteuid(0); {change}")
    assert puppet.errno(look) == "EACCES"
    puppet("os.seteuid(0)")
    close_all([puppet])
