"""An archive looks like the tree that it unpacks to."""

import os
import subprocess
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest
from sources.archive.packing import LOOK, PACK, link_to, noise, pack, tar_of
from testbed import MIB

CPYTHON = Path(sysconfig.get_path("stdlib"), "test")


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    root = tmp_path_factory.mktemp("tree")
    files = {"a b/é#.txt": b"alpha", f"{'d' * 120}/{'n' * 200}": b"long", "empty": b"", "BZh": b"x"}
    files |= {"large": noise(5 * MIB) + bytes(MIB)} | {f"many/{n}": noise(n, n) for n in range(300)}
    for name, content in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_bytes(content)
    with open(root / "sparse", "wb") as sparse:
        for at in range(1, 9):
            os.pwrite(sparse.fileno(), b"island %d" % at, at * MIB)
    (root / "nothing").mkdir()
    (root / "hard").hardlink_to(root / "large")
    for name, target in {"link": "a b/é#.txt", "near": "far", "far": "many", "dead": "x"}.items():
        (root / name).symlink_to(target)
    return root


def looked_at(folder, script=LOOK):
    return subprocess.check_output(["sh", "-ec", script, "-", folder]).decode(errors="replace")


@pytest.mark.parametrize("kind", PACK)
def test_the_tree_is_the_same(cluster, shown, tree, kind):
    script = LOOK + "ls near/ | md5sum; cat link; (cd near; cat 7 ../link) | md5sum"
    archive = pack(kind, tree, cluster.folder / "set.data")
    expected = looked_at(tree, script).strip()
    assert shown.output(archive, script) == expected
    # With the kept index, nothing is spooled; and on so small a tier, files come in chunks.
    assert shown.output(archive, script, 1, 1, "3M") == expected
    assert not shown.path.exists()


def test_modes_times_and_hard_links(cluster, shown, tree):
    script = """cd "$1"; stat -c '%n %a %h %Y' large hard empty; [ large -ef hard ]"""
    archive = pack("pax", tree, cluster.folder / "set.tar")
    assert shown.output(archive, script) == looked_at(tree, script).strip()


def test_ustar_and_a_name_with_a_line_break(cluster, shown):
    with tarfile.open(
        archive := cluster.folder / "set.tar", "w", format=tarfile.USTAR_FORMAT
    ) as tar:
        tar.addfile(tarfile.TarInfo(f"{'d' * 120}/a\nb"))
    assert shown.output(archive, 'find "$1" -type f -printf %f') == "a\nb"


def cpython_archives():
    """Those of Python's own tests, if it has them."""
    return sorted(path for pattern in ("*.tar*", "*.zip") for path in CPYTHON.rglob(pattern))


@pytest.mark.parametrize("archive", cpython_archives(), ids=lambda path: path.name)
def test_cpython_s_archives_are_as_tar_and_unzip_unpack_them_or_are_refused(
    cluster, shown, archive
):
    (unpacked := cluster.folder / "unpacked").mkdir()
    words = ["unzip", "-qo"] if archive.suffix == ".zip" else ["tar", "--no-same-owner", "-xf"]
    subprocess.run([*words, archive], cwd=unpacked, capture_output=True, check=False)
    for path in list(unpacked.iterdir()) if "cp437" in archive.name else ():
        path.rename(path.with_name(os.fsencode(path.name).decode("latin-1")))  # as unzip spells it
    script = f"{{ {LOOK} }} | cat -v"
    node = shown.start(archive, script)
    if node.popen.wait(60):
        [line] = node.stderr.splitlines()
        assert archive.name in line and archive.name == "recursion.tar"
    else:
        assert node.stdout.strip() == looked_at(unpacked, script).strip()


def test_the_last_of_a_name_wins_and_a_directory_over_a_file(cluster, shown):
    tar_of(
        cluster.folder / "1.tar", ("a", b"old"), ("./a", b"new"), ("b", b"first"), ("c", b"file")
    )
    with zipfile.ZipFile(cluster.folder / "2.tar", "w") as second:
        second.writestr("b", "second"), second.writestr("c/d", "below")
    node = shown.start(cluster.folder / "?.tar", 'cd "$1"; cat a b c/d')
    assert node.finish() == "newsecondbelow"
    assert "2 of its members, such as 'a', give way to a later one" in node.stderr
    assert "left out 1 of its members, such as 'c'" in node.stderr


def test_no_name_and_no_link_leads_outside(cluster, shown):
    (outside := cluster.folder / "outside").mkdir()
    archive = tar_of(
        cluster.folder / "set.tar",
        ("../outside/up/a", b"x"),
        (f"{outside}/absolute/a", b"x"),
        ("through", link_to(str(outside))),
        ("through/a/b", b"x"),
        ("out", link_to("../outside")),
        ("here", link_to(".")),
        ("above", link_to("here/..")),
        ("pipe", {"type": tarfile.FIFOTYPE}),
    )
    script = f"""
        cd "$1"; cat .{outside}/absolute/a through/a/b
        for link in out above here; do if echo >$link/new || mkdir $link/made; then exit 1; fi; done
    """
    node = shown.start(archive, script)
    assert node.finish() == "xx"
    assert "left out 3 of its members, such as '../outside/up/a'" in node.stderr
    assert not [*outside.iterdir()] and not shown.path.exists()


def test_a_directory_with_an_equals_sign_is_no_archive(cluster):
    (folder := cluster.folder / "year=2020").mkdir()
    (folder / "a").write_text("plain")
    (cluster.folder / "2020").touch()
    node = cluster.node("year=2020", ["cat", folder / "a"], cwd=cluster.folder)
    assert node.finish() == "plain"


def test_relative_paths_below_a_directory_that_looks_like_a_glob(cluster):
    (folder := cluster.folder / "run[1]").mkdir()
    tar_of(folder / "a.tar", ("a", b"alpha"))
    for archive in ("a.tar", "*.tar"):
        assert cluster.node(f"at={archive}", ["cat", "at/a"], cwd=folder).finish() == "alpha"


def test_times_that_no_file_can_have(cluster, shown):
    times = ["inf", "nan", str(2**70), str(-(2**70))]
    members = [(str(n), {"pax_headers": {"mtime": time}}) for n, time in enumerate(times)]
    archive = tar_of(cluster.folder / "set.tar", *members)
    assert shown.output(archive, 'ls "$1"').split() == list("0123")


def test_a_write_through_a_link_makes_no_file_in_the_link_s_place(cluster, shown):
    targets = {"out": "../new", "dead": "no/such", "loop": "loop"}
    archive = tar_of(cluster.folder / "set.tar", *((n, link_to(t)) for n, t in targets.items()))
    script = 'cd "$1"; for link in out dead loop; do tee $link </dev/null 2>&1 || true; done'
    assert shown.output(archive, script).count("Read-only file system") == 3
    assert not shown.path.exists() and not (cluster.folder / "new").exists()


def test_links_that_point_outside_get_a_warning(cluster, shown):
    """A loader that skips what is no file would take the dataset for a smaller one."""
    (outside := cluster.folder / "outside").touch()
    links = {"d/far": str(outside), "d/up": "../../outside", "d/in": "../a", "d/top": ".."}
    members = [(name, link_to(target)) for name, target in links.items()]
    node = shown.start(tar_of(cluster.folder / "set.tar", ("a", b"x"), *members), 'cat "$1/d/in"')
    assert node.finish() == "x" and "2 of its links, such as 'd/far', point outside" in node.stderr


def test_a_file_that_takes_a_hard_link_s_name_has_its_own_inode(cluster, shown):
    hard = {"type": tarfile.LNKTYPE, "linkname": "a"}
    members = ("a", b"old"), ("b", hard), ("a", b"new"), ("c", hard)
    script = f'cp -a "$1" {cluster.folder}/copy; cd {cluster.folder}/copy; cat a b c'
    assert shown.output(tar_of(cluster.folder / "set.tar", *members), script) == "newoldnew"


def test_an_incremental_tar_and_a_directory_that_only_its_slash_marks(cluster, shown, tree):
    words = ["tar", "-g", cluster.folder / "snapshot", "-cSf", cluster.folder / "1.tar", "."]
    subprocess.run(words, cwd=tree, check=True)
    assert shown.output(cluster.folder / "1.tar", LOOK) == looked_at(tree).strip()
    shown.output(tar_of(cluster.folder / "2.tar", ("d/", b"")), 'test -d "$1/d"')
