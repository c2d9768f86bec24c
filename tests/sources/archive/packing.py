"""Makes archives with the programs that people use, and looks at them through milkweed."""

import io
import random
import subprocess
import tarfile

from testbed import write_checked

from milkweed.sources.archive.files import LocalFiles
from milkweed.sources.archive.indexer import Indexer
from milkweed.sources.archive.split import JoinedFiles

# Each writes the working directory to $1.
PACK = {
    "gnu": 'tar --format=gnu -cSf "$1" .',
    "pax": 'tar --format=pax -cSf "$1" .',
    "gzip": 'tar -cSzf "$1" .',
    "zstd": 'tar -cS . | zstd -q >"$1"',
    "pzstd": 'tar -cS . | pzstd -1 -q -p 1 >"$1"',
    "bzip2": 'tar -cS . | bzip2 -1 >"$1"',
    "xz": 'tar -cS . | xz -0 >"$1"',
    "deflated": 'zip -qry - . | cat >"$1"',
    "stored": 'zip -qry0 "$1.zip" . && mv "$1.zip" "$1"',
    "zip64": 'zip -qry -fz "$1.zip" . && mv "$1.zip" "$1"',
    "image": 'mksquashfs . "$1" -noappend -quiet -no-progress -comp zstd -Xcompression-level 1',
}
LOOK = """
    cd "$1"
    find . -mindepth 1 -type d -printf 'd %p\\n' -o -type l -printf 'l %p %l\\n' \\
        -o -type f -printf 'f %p %s\\n' | sort
    find . -type f -size -2048k -exec md5sum {} + | sort
    find . -type f -size +2047k | sort | xargs -r cat | md5sum
"""


def pack(kind, folder, archive):
    subprocess.run(["sh", "-ec", PACK[kind], "-", archive], cwd=folder, check=True)
    return archive


def tar_of(path, *members, mode="w"):
    """Each is a name and its content, or a name and a dictionary of TarInfo's fields."""
    with tarfile.open(path, mode) as tar:
        for name, content in members:
            header = tarfile.TarInfo(name)
            if isinstance(content, dict):
                tar.addfile(_with(header, content))
            else:
                header.size = len(content)
                tar.addfile(header, io.BytesIO(content))
    return path


def _with(header, fields):
    for name, value in fields.items():
        setattr(header, name, value)
    return header


def link_to(target):
    return {"type": tarfile.SYMTYPE, "linkname": target}


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def noisy_dataset(root, count, size, per_folder=300):
    """As `make_dataset` makes, but no compression shrinks it."""
    for number in range(count):
        write_checked(root / f"class-{number // per_folder}", f"{number:07}", noise(size, number))
    return root


def index_of(path):
    files = JoinedFiles(LocalFiles(str(path)))
    return Indexer(files, files.describe((files.names() or [str(path)])[0]), list).run()[0]


class Shown:
    """Runs commands that see archives at `path`."""

    def __init__(self, cluster):
        self._cluster, self.path = cluster, cluster.folder / "shown"

    def start(self, archive, script, *arguments, options=(), **more):
        command = ["sh", "-ec", script, "-", self.path]
        options = ["--pool", self._cluster.folder / "pool", "--listen", "127.0.0.1", *options]
        return self._cluster.node(
            f"{self.path}={archive}", command, *arguments, options=options, **more
        )

    def output(self, *arguments, **more):
        return self.start(*arguments, **more).finish()

    def refusal(self, archive):
        node = self.start(archive, "echo started")
        assert node.popen.wait(60) in (2, 125) and not node.stdout, node.stderr
        assert not self.path.exists()
        [line] = node.stderr.splitlines()
        return line
