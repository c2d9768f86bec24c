"""Archives as people make them. GNU tar, unzip and unsquashfs say what is in each.

Most of these read the source directly, with no job around it, so that many cases are cheap.
"""

import io
import os
import random
import stat
import struct
import subprocess
import tarfile
import zipfile
import zlib

import pytest
from sources.archive.packing import index_of, noise, pack, tar_of
from testbed import KIB, MIB

from milkweed.abi.settings import Dataset
from milkweed.abi.transfer_errors import SourceError, TransferError
from milkweed.errors import CannotCacheError
from milkweed.sources import Filter, Surroundings
from milkweed.sources.archive import open_source
from milkweed.sources.archive.files import ArchiveError
from milkweed.sources.tree import SECOND, Tree
from milkweed.sources.virtual import virtual_files

SEEDS = int(os.environ.get("ARCHIVE_SEEDS", "8"))
ROOT = b"/shown"


class Opened:
    def __init__(self, pattern):
        self.dataset = Dataset(os.fsdecode(ROOT), str(pattern), is_archive=True)
        self.source, self.tree = open_source(self.dataset, Surroundings()), Tree()
        self.warnings = self.source.list(self.tree, Filter([], []), [])
        self.files = {file.path[len(ROOT) + 1 :]: file for file in virtual_files(self.tree)}

    def read(self, name, start=0, size=None):
        file = self.files[name]
        with open(os.memfd_create("member"), "rb") as out:
            self.source.read(file, start, file.size if size is None else size, out.fileno())
            return out.read()

    def contents(self):
        return {name: self.read(name) for name in self.files}

    def look(self):
        """Returns the same as `look_at` does for a real directory."""
        seen = {}
        for path, folder in self.tree.listed.items():
            for index, entry in list(enumerate(folder.entries))[2:]:
                name, mode = (
                    os.path.join(path, folder.name(index))[len(ROOT) + 1 :],
                    int(entry["mode"]),
                )
                seen[name] = folder.targets.get(index)
                if stat.S_ISREG(mode):
                    content = zlib.crc32(self.read(name))
                    seen[name] = (
                        mode,
                        entry["nlink"],
                        entry["mtime"] // SECOND,
                        entry["size"],
                        content,
                    )
        return seen


def look_at(root):
    seen = {}
    for path in root.rglob("*"):
        name, it = os.fsencode(path.relative_to(root)), path.lstat()
        seen[name] = os.fsencode(os.readlink(path)) if path.is_symlink() else None
        if stat.S_ISREG(it.st_mode):
            content = zlib.crc32(path.read_bytes())
            seen[name] = it.st_mode, it.st_nlink, it.st_mtime_ns // SECOND, it.st_size, content
    return seen


def shell(script, folder):
    environment = os.environ | {"LC_ALL": "C.UTF-8"}
    done = subprocess.run(["sh", "-ec", script], cwd=folder, env=environment, capture_output=True)
    assert done.returncode == 0, (script, done.stdout, done.stderr)


def plant(root, chance):
    def new_name():
        letters = chance.choice(["abc012", "a b-é猫#%'", "x\\.y"])
        length = chance.choice([1, 5, 12, 12, 70])
        return f"n{next(numbers)}" + "".join(chance.choices(letters, k=length))

    numbers, folders, files = iter(range(1000)), [root], []
    root.mkdir()
    for _ in range(chance.randrange(20, 120)):
        path, kind = chance.choice(folders) / new_name(), chance.random()
        if kind < 0.15:
            path.mkdir(), folders.append(path)
        elif kind < 0.25 and files:
            path.symlink_to(os.path.relpath(chance.choice(files + folders), path.parent))
        elif kind < 0.3 and files:
            path.hardlink_to(chance.choice(files))
        else:
            size = chance.choice(
                [0, 1, 512, 4 * KIB, 128 * KIB, *chance.choices(range(70_000), k=5)]
            )
            with open(path, "wb") as file:
                for _ in range(chance.choice([1] * 8 + [3, 30])):  # with holes between them
                    file.write(chance.choice([noise(size), bytes(size), b"text " * (size // 5)]))
                    file.seek(chance.choice([0, 8 * KIB, 40 * KIB]), os.SEEK_CUR)
                    size %= 9000
                file.truncate() if chance.random() < 0.1 else None
            path.chmod(chance.choice([0o644, 0o600, 0o755, 0o444]))
            os.utime(path, ns=(0, chance.randrange(10**18, 2 * 10**18)))
            files.append(path)


def random_tar(pick):
    form = pick(
        ["gnu", "oldgnu", "pax", *(f"pax -S --sparse-version={v}" for v in ("0.0", "0.1", "1.0"))]
    )
    packer = pick(["cat", "cat", "gzip -1", "zstd -1", "pzstd -1 -p 1", "bzip2 -1", "xz -0"])
    options = pick(["", "-S", "-S -b 1", "--sort=name", "--hard-dereference", "--owner=9999999"])
    make = f"tar --format={form} {options} -c . | {packer} >../whole"
    return make, f"{packer.split()[0] + ' -d' * (packer != 'cat')} <../whole | tar -xp"


def random_zip(pick):
    options, parts = pick(["-0", "-1", "-9", "-fz", "-Z bzip2", "-D"]), pick(["", "-s 64k"])
    make = f"zip -qry {options} ../one.zip .; "  # unzip cannot read a split one
    make += f"zip -qry {options} {parts} ../out/set.zip ." if parts else "cp ../one.zip ../whole"
    return make, "unzip -q ../one.zip"


def random_image(pick):
    compressor = pick(["gzip", "zstd -Xcompression-level 1", "xz", "lz4", "lz4 -Xhc"])
    options = [
        pick(["", "-b 4k", "-b 1M"]),
        pick(["", "-no-fragments", "-always-use-fragments"]),
        pick(["", "-noI", "-noD -noF", "-no-sparse", "-no-duplicates", "-no-exports -nopad"]),
    ]
    make = f"mksquashfs . ../whole -mem 64M {' '.join(options)} -comp {compressor}"
    return make, "unsquashfs -f -d . ../whole"


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("tool", [random_tar, random_zip, random_image])
def test_a_random_tree_reads_as_it_unpacks(tmp_path, tool, seed):
    chance = random.Random(f"{tool.__name__} {seed}")
    plant(tmp_path / "tree", chance)
    (tmp_path / "out").mkdir(), (tmp_path / "unpacked").mkdir()
    make, unpack = tool(chance.choice)
    shell(make, tmp_path / "tree"), shell(unpack, tmp_path / "unpacked")
    if (tmp_path / "whole").exists():
        cuts = [
            "-n 1",
            "-n 1",
            "-n 3",
            "-b 10k",
            "-d -b 5120",
            "-a 3 -b 33333 --additional-suffix=.part",
        ]
        shell(f"split {chance.choice(cuts)} ../whole set.", tmp_path / "out")
    opened = Opened(tmp_path / "out/*")
    assert opened.look() == look_at(tmp_path / "unpacked"), make
    for name, file in opened.files.items():
        start = chance.randint(0, file.size)
        size = chance.randint(0, file.size - start)
        whole = (tmp_path / "unpacked" / os.fsdecode(name)).read_bytes()
        assert opened.read(name, start, size) == whole[start : start + size], make


@pytest.mark.parametrize("method", ["Copy", "Deflate", "Deflate64", "BZip2", "LZMA"])
def test_a_zip_s_methods_whole_and_in_any_order(tmp_path, method):
    contents = {b"empty": b"", b"small": b"text " * 99, b"large": (noise(40_000) + bytes(MIB)) * 9}
    for name, content in contents.items():
        (tmp_path / name.decode()).write_bytes(content)
    shell(f"7z a -mm={method} -mx=1 set.zip *", tmp_path)
    assert (opened := Opened(tmp_path / "set.zip")).contents() == contents
    for start in (5 * MIB, 8 * MIB, 10, 6 * MIB, len(contents[b"large"]) - MIB):
        assert opened.read(b"large", start, MIB) == contents[b"large"][start : start + MIB]


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_the_last_byte_of_a_damaged_member_is_never_given(tmp_path, method):
    with zipfile.ZipFile(archive := tmp_path / "set.zip", "w", method, compresslevel=0) as out:
        out.writestr("large", b"original" + bytes(9 * MIB))
    archive.write_bytes(archive.read_bytes().replace(b"original", b"0riginal"))
    with pytest.raises(SourceError) as failure:
        Opened(archive).read(b"large", 9 * MIB, 8)
    assert "fails its checksum" in failure.value.cause


def unicode_path(stored, name):
    return (
        struct.pack("<HHBI", 0x7075, 5 + len(name.encode()), 1, zlib.crc32(stored)) + name.encode()
    )


GBK, SHIFT_JIS = "训练/猫".encode("gbk"), "data/予測".encode("cp932")


@pytest.mark.parametrize(
    ("stored", "system", "extra", "shown"),
    [
        (GBK, 0, unicode_path(GBK, "训练/猫"), "训练/猫".encode()),
        (GBK, 3, unicode_path(GBK, "训练/猫"), "训练/猫".encode()),
        (b"renamed", 0, unicode_path(b"earlier", "earlier"), b"renamed"),
        ("été/猫".encode(), 0, b"", "été/猫".encode()),
        ("été".encode("cp437"), 0, b"", "été".encode()),
        (SHIFT_JIS, 3, b"", SHIFT_JIS),
        (SHIFT_JIS, 0, b"", SHIFT_JIS.decode("cp437").encode()),
        (b"dos\\name", 0, b"", b"dos/name"),
        (b"unix\\name", 3, b"", b"unix\\name"),
    ],
)
def test_a_zip_s_names(tmp_path, stored, system, extra, shown):
    member = zipfile.ZipInfo(placeholder := "n" * len(stored))
    member.create_system, member.extra = system, extra
    with zipfile.ZipFile(archive := tmp_path / "set.zip", "w") as out:
        out.writestr(member, "alpha")
    archive.write_bytes(archive.read_bytes().replace(placeholder.encode(), stored))
    assert Opened(archive).contents() == {shown: b"alpha"}


@pytest.mark.parametrize("version", ["0.1", "1.0"])
def test_a_sparse_member_s_size_record_counts_what_is_stored(tmp_path, version):
    stored, records = b"a" * 512 + b"z" * 512, {"size": "8704", "map": "0,512,8192,512"}
    if version == "1.0":
        stored = b"2\n0\n512\n8192\n512\n".ljust(512, b"\0") + stored
        records = {"major": "1", "minor": "0", "realsize": "8704"}
    (member := tarfile.TarInfo("table")).size = len(stored)
    member.pax_headers = {f"GNU.sparse.{key}": value for key, value in records.items()}
    member.pax_headers["size"] = str(len(stored))
    with tarfile.open(archive := tmp_path / "set.tar", "w") as out:
        out.addfile(member, io.BytesIO(stored)), out.addfile(tarfile.TarInfo("next"))
    assert Opened(archive).contents() == {
        b"table": b"a" * 512 + bytes(7680) + b"z" * 512,
        b"next": b"",
    }


def test_zstd_s_skippable_frames(tmp_path):
    plain = tar_of(tmp_path / "plain", ("a", b"alpha"), ("b", b"beta")).read_bytes()
    frames = [subprocess.check_output("zstd", input=part) for part in (plain[:700], plain[700:])]
    skipped = [struct.pack("<II", 0x184D2A50 + n, n) + bytes(n) for n in (15, 0, 14)]
    (archive := tmp_path / "set").write_bytes(b"".join(map(bytes.__add__, skipped, [*frames, b""])))
    assert Opened(archive).contents() == {b"a": b"alpha", b"b": b"beta"}


@pytest.fixture
def folder(tmp_path):
    """Its members take 1 KiB each in a tar, so that each part of that begins with a header."""
    (tmp_path / "tree").mkdir()
    for number in range(100):
        (tmp_path / f"tree/{number}").write_bytes(noise(500, number))
    return tmp_path


def test_several_split_archives_and_counters_that_grow(folder):
    shell(
        "cd tree; tar -c 1 | split -b 2k - ../a1.; tar -c [02-9]* 1? | split -db 1k - ../a2.",
        folder,
    )
    assert (folder / "a2.9000").exists()
    assert Opened(folder / "a*").look() == look_at(folder / "tree")


def test_parts_with_hexadecimal_counters(folder):
    shell("cd tree; tar -c . | split -xb 300 - ../set.", folder)
    assert (folder / "set.f000").exists()
    assert Opened(folder / "set.*").look() == look_at(folder / "tree")


def test_parts_that_are_named_as_archives(folder):
    shell("cd tree; tar -cz . | split -db 9k --additional-suffix=.tar.gz - ../part-", folder)
    assert Opened(folder / "part-*").look() == look_at(folder / "tree")


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("rm set.ac", "is truncated"),
        ("rm $(ls set.* | tail -n 4)", "without tar's closing blocks"),
        ("truncate -s 1k set.ac", "parts of different sizes"),
        ("rm set.*; tar -cf set.0.tar tree; echo '<html>' >set.1.tar", "neither a part of it"),
        ("rm set.*; zip -qr set.0.zip tree; echo '<html>' >set.1.zip", "neither zip nor tar"),
        (
            "rm set.*; tar -c tree/* | head -c 4k >set.0.tar; tar -cf set.1.tar tree",
            "closing blocks",
        ),
        ("rm set.*; cp -r tree more; zip -qr -s 64k set.zip tree more; rm set.z01", "zip"),
    ],
)
def test_parts_that_do_not_add_up_are_refused(folder, script, cause):
    shell(f"tar -c tree/* | split -b 8k - set.; {script}", folder)
    with pytest.raises(CannotCacheError, match=cause):
        Opened(folder / "set.*")


@pytest.mark.parametrize("change", ["touch -a set.ab", "chmod g+w set.*", "ln set.aa other"])
def test_a_change_that_leaves_the_content_ends_no_read(folder, change):
    shell("tar -cf whole tree; split -n 2 whole set.", folder)
    opened = Opened(folder / "set.*")
    shell(change, folder)
    assert opened.read(b"tree/7") == noise(500, 7)
    opened.source = open_source(opened.dataset, Surroundings())  # as on a node that looks only now
    assert len(opened.contents()) == 100
    shell("cp -p set.aa new; mv new set.aa; touch set.ab", folder)
    for name in opened.files:
        with pytest.raises(TransferError):
            opened.read(name)


@pytest.mark.parametrize(
    ("offset", "value", "cause"),
    [
        (4, b"\xff" * 4, "more than 50,000,000 members"),
        (16, b"\xff" * 4, "more than 50,000,000 members"),
        (16, b"\0\0\0\1", "make no sense"),
        (22, b"\x3f", "make no sense"),
        (20, b"\3", "lzo"),
        (28, b"\3", "version 3"),
        (40, b"\xff" * 7, "is truncated"),
        (32, b"\xff" * 8, "make no sense"),
    ],
)
def test_an_image_with_an_absurd_superblock(folder, offset, value, cause):
    with open(image := pack("image", folder / "tree", folder / "image"), "r+b") as file:
        file.seek(offset), file.write(value)
    with pytest.raises(ArchiveError, match=cause):
        index_of(image)


def test_an_image_with_an_absurd_file_or_a_circle(tmp_path):
    shell("mkdir -p tree/folder; truncate -s 77777 tree/file; mksquashfs tree image -noI", tmp_path)
    content = (image := tmp_path / "image").read_bytes()
    image.write_bytes(content.replace(struct.pack("<Q", 77777), struct.pack("<Q", 1 << 60), 1))
    with pytest.raises(ArchiveError, match="unpacks to more than"):
        index_of(image)
    entry = content.index(b"folder") - 8  # it gets the root's inode
    image.write_bytes(content[:entry] + content[32:34] + content[entry + 2 :])
    with pytest.raises(ArchiveError, match="make no sense"):
        index_of(image)
