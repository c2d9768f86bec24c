"""--immutable: a later job, on any node, needs no scan."""

import os
import subprocess
import time
from pathlib import Path

import pytest
from testbed import close_all, workload

from milkweed.abi.layout import CATALOG_FORMAT, Session
from milkweed.catalog import Catalog


@pytest.fixture
def job(cluster, small_files):
    """Runs one on a node of its own, and returns whether it scanned."""
    nodes = iter(range(99))
    options = ["--immutable", "--pool", cluster.folder / "pool", "--listen", "127.0.0.1"]

    def run(command=("true",), more=()):
        time.sleep(0.03)
        node = next(nodes)
        cluster.node(small_files, command, node, options=[*options, "--strict", *more]).finish()
        return "scanned" in (cluster.folder / f"log-{node}").read_text()

    run.options = options
    return run


def kept_in(cluster):
    return sorted((cluster.folder / "pool").glob("*-catalogs/*"))


def test_the_next_job_does_not_scan(job, small_files):
    assert [job(), job(workload(small_files)), job(more=["--exclude", "class-001"])] == [
        True,
        False,
        True,
    ]


@pytest.mark.parametrize(
    "change", ["touch class-003/new", "rm -r class-001", "mv $PWD $PWD.old; cp -a $PWD.old $PWD"]
)
def test_a_broken_promise_is_caught_at_the_top(job, small_files, change):
    job()
    subprocess.run(change, shell=True, check=True, cwd=small_files)
    assert [job(), job()] == [True, False]


def test_the_jobs_own_write_is_seen_and_ends_the_promise(job, small_files, cluster):
    job()
    path = next(small_files.glob("*/*"))
    assert not job(["sh", "-c", f"cat {path} >/dev/null; echo new >{path}; grep -qx new {path}"])
    assert not kept_in(cluster)


def test_a_damaged_one_is_replaced(job, cluster):
    job()
    os.truncate(kept_in(cluster)[0], 999)
    assert [job(), job()] == [True, False]


def test_clean_forgets_it(job, cluster, small_files):
    job()
    clean = ["clean", "--cache", cluster.cache(), "--pool", cluster.folder / "pool"]
    cluster.milkweed(*clean, cluster.folder / "other").finish()
    assert "would forget" in cluster.milkweed(*clean, "--dry-run").finish() and kept_in(cluster)
    assert f"forgot: the catalog of {small_files}" in cluster.milkweed(*clean, small_files).finish()
    assert not kept_in(cluster)


def test_a_name_that_it_lacks_is_absent_until_the_job_adds_it(job, cluster, small_files):
    puppet = cluster.puppet(
        small_files, options=[*job.options, "--strict", "--exclude", "class-001"]
    )
    looks = ["os.stat(p)", "os.lstat(p)", "open(p)", "os.open(p + '/below', 0)"]
    (small_files / "class-000/unseen").touch()  # so the source would not say ENOENT
    (small_files / ".snapshot").mkdir()
    assert puppet("os.path.isdir(D + '/.snapshot')")
    puppet("p = D + '/class-000/unseen'")
    assert [puppet.errno(look) for look in looks] == ["ENOENT"] * 4 and not puppet(
        "os.access(p, os.R_OK)"
    )
    assert puppet("os.path.isdir(D + '/class-001')")
    assert puppet.errno("os.stat(D + '/' + 'x' * 256)") == "ENAMETOOLONG"
    assert puppet("Path(D, 'class-002/new').write_text('new'); read('class-002/new')") == "new"
    close_all([puppet])


@pytest.mark.parametrize("version", range(1, CATALOG_FORMAT + 1))
def test_every_format_opens(version):
    """Never regenerate one: a new format gets a new file beside them."""
    catalog = Catalog(Path(__file__).with_name(f"catalog-{version}.bin"), Session())
    file = catalog.identity_of(catalog.find(b"/data/small")[0])
    assert (file.size, file.ino, file.mtime, len(catalog.pieces)) == (40, 7, 10**18 + 1, 5)


def test_a_write_ends_the_promise_for_jobs_with_other_filters_too(job, small_files, cluster):
    job()
    job(["sh", "-c", f"echo new >{next(small_files.glob('*/*'))}"], ["--exclude", "nothing"])
    assert not kept_in(cluster)
