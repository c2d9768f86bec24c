"""A path is not always the same file, nor has a file only one path. These are all in bulk."""

import os

import pytest
from testbed import close_all, opens_in, pad_tree, reads_in

LIBC = "import ctypes, subprocess; libc = ctypes.CDLL(None)"
BIND = 4096


@pytest.fixture
def data(cluster):
    files = {"data/a": "old", "data/my set/b": "old", "data/kept": "kept", "other/b": "mounted"}
    for name, content in files.items():
        (cluster.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (cluster.folder / name).write_text(content)
    (cluster.folder / "alias").mkdir()
    return pad_tree(cluster.folder / "data")


def after(unshared, script, *arguments):
    """The words that run a command in mounts of its own, once the script has changed them."""
    return [*unshared, "sh", "-ec", f'{script}; shift {len(arguments)}; exec "$@"', "-", *arguments]


def warm(cluster, data, **options):
    [puppet] = cluster.puppets(data, 1, **options)
    puppet(f"{LIBC}; use_padding(); os.chdir({str(cluster.folder)!r})")
    assert puppet("read('a'), read('kept'), os.listdir(D + '/my set')") == ["old", "kept", ["b"]]
    puppet("read('my set/b')")
    return puppet


@pytest.mark.parametrize(
    "mount",
    [
        "subprocess.run(['mount', '--bind', 'other', 'data/my set'])",
        "subprocess.run(['mount', '--bind', 'other/b', 'data/my set/b'])",
        "subprocess.run(['/bin/mount', '--bind', 'other', 'data/my set'], env={})",
        f"libc.mount(b'other', b'data/my set', None, {BIND}, None)",
        f"libc.unshare(0x20000); libc.mount(b'other', b'data/my set', None, {BIND}, None)",
    ],
)
def test_what_the_job_mounts_is_read_and_the_rest_stays_cached(cluster, data, unshared, mount):
    puppet = warm(cluster, data, before=unshared)
    puppet(mount)
    # A program with no shim, such as a setuid mount, may change names beside its arguments.
    with (reads_in if "subprocess" in mount else opens_in)(data) as opens:
        assert puppet("read('my set/b'), os.stat(D + '/my set/b').st_size") == ["mounted", 7]
        assert puppet("subprocess.getoutput('cat data/my*/b data/kept')") == "mountedkept"
    assert not any("kept" in str(name) for name in opens)
    node = puppet.close()
    node.finish()
    assert cluster.stats()["bypassed_other_mount"] == 2 and "leads to other files" in node.stderr


def test_a_mount_in_another_namespace_leaves_this_one_cached(cluster, data, unshared):
    puppet = warm(cluster, data, before=unshared)
    script = "mount --bind other data/my*; cat data/my*/b"
    assert puppet(f"subprocess.getoutput('unshare -m sh -c \"{script}\"')") == "mounted"
    with reads_in(data) as opens:
        assert puppet("read('my set/b')") == "old"
    assert not opens


def test_what_the_job_unmounts_is_gone(cluster, data, unshared):
    before = after(unshared, 'mount --bind "$1" "$2"', cluster.folder / "other", data / "my set")
    puppet = warm(cluster, data, before=before)
    assert puppet("read('my set/b')") == "mounted"
    assert puppet("libc.umount2(b'data/my set', 2), read('my set/b')") == [0, "old"]


def test_a_chroot_has_files_of_its_own(cluster, data, unshared):
    (inner := cluster.folder / "root" / data.relative_to("/")).mkdir(parents=True)
    (inner / "a").write_text("inner")
    puppet = warm(cluster, data, before=unshared)
    puppet("os.chroot('root')")
    assert puppet("read('a'), os.path.exists(D + '/kept')") == ["inner", False]


def test_a_process_that_joins_other_mounts_sees_them(cluster, data, unshared):
    puppet = warm(cluster, data, before=unshared)
    puppet("""
        words = ["unshare", "-m", "sh", "-c", "mount --bind other data/my*; echo; cat"]
        child = subprocess.Popen(words, stdin=-1, stdout=-1)
        child.stdout.readline(), read("my set/b")
        libc.setns(os.open(f"/proc/{child.pid}/ns/mnt", os.O_RDONLY), 0)
    """)
    assert puppet("read('my set/b')") == "mounted"


WAYS_IN = {
    "a second mount": "way = 'alias'",
    "a deleted directory": "os.mkdir('x'); os.chdir('x'); os.rmdir('../x'); way = '../data'",
    "a deleted descriptor": """
        os.mkdir('x'); fd = os.open('x', os.O_RDONLY); os.rmdir('x')
        way = f'/proc/self/fd/{fd}/../data'
    """,
    "a deep directory": """
        for _ in range(20): os.mkdir('d' * 250); os.chdir('d' * 250)
        way = '../' * 20 + 'data'
    """,
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_a_change_is_known_by_its_file(cluster, data, unshared, way):
    for name in ("mode", "removed", "moved", "replaced", "linked"):
        (data / name).write_text(name)
    (data / "link").symlink_to("linked")
    before = after(unshared, 'mount --bind "$1" "$2"', data, cluster.folder / "alias")
    writer, reader = cluster.puppets(data, 2, before=before)
    look = """
        {str(path): (path.stat().st_mode, path.is_file() and path.read_text())
         for path in Path(D).rglob('*')}, Path(D, 'removed').exists(), Path(D, 'my set/b').exists()
    """
    reader("use_padding()"), writer("use_padding()")
    assert reader(look) == writer(look)
    writer(f"os.chdir({str(cluster.folder)!r})"), writer(WAYS_IN[way])
    changes = """
        Path(way, 'a').write_text('new'), Path(way, 'link').write_text('new')
        os.chmod(way + '/mode', 0o700), os.unlink(way + '/removed')
        os.rename(way + '/moved', way + '/replaced'), os.rename(way + '/my set', way + '/set')
    """
    assert writer(changes) == [None, None]
    truth = {
        str(path): [path.stat().st_mode, path.is_file() and path.read_text()]
        for path in data.rglob("*")
    }
    with reads_in(data) as reads:
        assert reader(look) == writer(look) == [truth, False, False]
    assert not any("kept" in str(name) for name in reads)
    close_all([writer, reader])


def test_a_write_by_a_hard_link_outside_is_seen(cluster, data):
    os.link(data / "a", cluster.folder / "twin")
    os.link(data / "a", data / "twin")
    puppet = warm(cluster, data)
    puppet("read('twin'), Path('twin').write_text('new')")
    assert puppet("read('a'), read('twin')") == ["new", "new"]


def test_a_write_by_a_link_to_a_descriptor_goes_to_the_source(cluster, data):
    puppet = warm(cluster, data)
    puppet("os.symlink(f'/dev/fd/{os.open(D + \"/a\", os.O_RDONLY)}', 'link')")
    assert puppet("os.path.samefile('link', D + '/a'), Path('link').write_text('new')") == [True, 3]
    assert puppet("read('a')") == (data / "a").read_text() == "new"
