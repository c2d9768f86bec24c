"""What is wrong with an archive is said, and never gives a smaller dataset or a wrong byte."""

import gzip
import io
import os
import random
import subprocess
import tarfile
import zipfile

import pytest
from sources.archive.packing import PACK, index_of, noise, noisy_dataset, pack, tar_of
from testbed import KIB, MIB

from milkweed.sources.archive import index
from milkweed.sources.archive.files import ArchiveError


@pytest.fixture(scope="module")
def loose(tmp_path_factory):
    return noisy_dataset(tmp_path_factory.mktemp("loose"), 20, 3 * KIB)


def names_in(path):
    return sorted(row.name for row in index_of(path).rows)


@pytest.mark.parametrize("kind", PACK)
def test_cut_anywhere_it_is_refused_or_whole(tmp_path, loose, kind):
    content = pack(kind, loose, archive := tmp_path / "set").read_bytes()
    whole, refused = names_in(archive), 0
    ends = [0, *random.Random(0).sample(range(len(content)), 25), *range(512, 9000, 512)]
    for end in [*ends, len(content) - 1]:
        archive.write_bytes(content[:end])
        try:
            assert names_in(archive) == whole
        except ArchiveError:
            refused += 1
    assert refused > 30


@pytest.mark.parametrize("kind", PACK)
def test_damage_gives_an_index_or_a_refusal(tmp_path, loose, kind):
    content, chance = pack(kind, loose, archive := tmp_path / "set").read_bytes(), random.Random(1)
    count = len(names_in(archive))
    for _ in range(30):
        damaged = bytearray(content)
        damaged[chance.choice([1, -1]) * chance.randrange(2000)] ^= 1 << chance.randrange(8)
        archive.write_bytes(damaged)
        try:
            assert len(names_in(archive)) == count
        except ArchiveError as error:
            assert str(error).startswith(("is ", "has ", "unpacks "))


def test_a_zip_that_is_cut_after_a_zip_inside_it(tmp_path):
    with zipfile.ZipFile(inner := io.BytesIO(), "w") as arrays:
        arrays.writestr("array.npy", "x")
    with zipfile.ZipFile(archive := tmp_path / "set.zip", "w") as outer:
        outer.writestr("0.npz", inner.getvalue()), outer.writestr("1", noise(KIB))
    archive.write_bytes(archive.read_bytes()[:500])
    with pytest.raises(ArchiveError, match="truncated"):
        index_of(archive)


def test_too_many_members(tmp_path, loose, monkeypatch):
    monkeypatch.setattr(index, "MOST_MEMBERS", 10)
    for kind in ("gzip", "stored"):
        with pytest.raises(ArchiveError, match="more than 10 members"):
            index_of(pack(kind, loose, tmp_path / kind))


def encrypted(path, loose):
    subprocess.run(["zip", "-qr", "-P", "secret", path, "."], cwd=loose, check=True)


def ppmd_zip(path, loose):
    subprocess.run(["7z", "a", "-mm=PPMd", path, __file__], capture_output=True, check=True)


def tar_bomb(path, loose):
    (header := tarfile.TarInfo("zeros")).size = 1 << 40
    path.write_bytes(gzip.compress(header.tobuf() + bytes(1 << 20)))


def zip_bomb(path, loose):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("zeros", "")
        archive.filelist[0].file_size = 1 << 31


def overlapping(path, loose):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a", "a"), archive.writestr("b", "b")
        archive.filelist[1].header_offset = 0


def cut(kind):
    return lambda path, loose: path.write_bytes(pack(kind, loose, path).read_bytes()[:20_000])


MISTAKES = {
    "matches no file": lambda path, loose: None,
    "is a directory": lambda path, loose: path.mkdir(),
    "is not a regular file": lambda path, loose: os.mkfifo(path),
    "is empty": lambda path, loose: path.touch(),
    "is neither zip nor tar": lambda path, loose: path.write_bytes(b"7z\xbc\xaf" + noise(KIB)),
    "holds no tar": lambda path, loose: path.write_bytes(gzip.compress(b"a,b\n" * KIB)),
    "is encrypted": encrypted,
    "packed with method 98": ppmd_zip,
    "unpacks to more than 200 times": tar_bomb,
    "200 times its size": zip_bomb,
    "overlap": overlapping,
    "is truncated: it ends": cut("gnu"),
    "is truncated: its compressed stream": cut("gzip"),
    "is truncated: the list": cut("stored"),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_is_one_line_before_the_command_starts(cluster, shown, loose, cause):
    MISTAKES[cause](archive := cluster.folder / "set.zip", loose)
    line = shown.refusal(archive)
    assert cause in line and str(archive) in line


def test_every_node_hears_of_a_truncated_archive_among_several(cluster, shown, loose):
    for number in range(5):
        pack("gnu", loose, cluster.folder / f"{number}.tar")
    cut("gnu")(cluster.folder / "3.tar", loose)
    nodes = [shown.start(cluster.folder / "*.tar", "echo started", n, 3) for n in range(3)]
    for node in nodes:
        assert (
            node.popen.wait(60) == 125 and "3.tar is truncated" in node.stderr and not node.stdout
        )


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_member_that_fails_its_checksum_gives_eio_and_spares_its_neighbours(
    cluster, shown, method
):
    with zipfile.ZipFile(archive := cluster.folder / "set.zip", "w", method) as out:
        out.writestr("a", "alpha"), out.writestr("bad", noise(9 * KIB)), out.writestr("c", "gamma")
    content = bytearray(archive.read_bytes())
    content[5 * KIB] ^= 1
    archive.write_bytes(content)
    node = shown.start(archive, 'cd "$1"; cat a; cat bad 2>&1 || cat c')
    assert node.finish() == "alphacat: bad: Input/output error\ngamma"
    assert "set.zip is damaged: a member fails its checksum (bad)" in node.stderr


def test_what_follows_a_tar_s_end_is_not_passed_over_in_silence(cluster, shown):
    parts = [tar_of(cluster.folder / name, (name, b"x")).read_bytes() for name in "ab"]
    (archive := cluster.folder / "set.tar").write_bytes(b"".join(parts))
    node = shown.start(archive, 'ls "$1"')
    assert node.finish() == "a" and "goes on after tar's closing blocks" in node.stderr


def test_an_archive_that_changes_during_the_job_gives_no_wrong_byte(cluster, shown):
    archive = tar_of(cluster.folder / "set.tar", ("a", b"old"))
    other = tar_of(cluster.folder / "other.tar", ("a", b"new"))
    script = f'cat {other} >{archive}; cat "$1/a" 2>&1 || true'
    assert shown.output(archive, script, 0, 1, "0").endswith("Stale file handle")


def test_a_negative_size_does_not_lead_in_circles(tmp_path):
    archive = tar_of(tmp_path / "set.tar", ("a", b"x"), ("b", {"pax_headers": {"size": "-1536"}}))
    with pytest.raises(ArchiveError, match="impossible size"):
        index_of(archive)


@pytest.mark.parametrize(("start", "size"), [(0, 6 * MIB), (MIB, 5 * MIB), (MIB, 2 * MIB)])
def test_a_hole_is_not_taken_for_a_tar_s_end(tmp_path, start, size):
    """A download in parts, or into room that was set aside, has holes until it is complete."""
    archive = tar_of(tmp_path / "set.tar", *((str(n), noise(100 * KIB)) for n in range(60)))
    with open(archive, "r+b") as file:
        file.seek(start), file.write(bytes(size))
    with pytest.raises(ArchiveError, match="hole of zeros"):
        index_of(archive)


def test_a_large_record_s_padding_is_no_hole(tmp_path, loose):
    subprocess.run(["tar", "-b", "8192", "-cf", tmp_path / "set.tar", "."], cwd=loose, check=True)
    assert names_in(tmp_path / "set.tar") == names_in(pack("gnu", loose, tmp_path / "plain.tar"))


def test_a_relative_path_that_cannot_be_looked_at_is_one_line(shown):
    assert "no archive matches" in shown.refusal("n" * 300)
