"""--immutable: a later job, on any node, needs no scan."""

import os
import struct
import subprocess
import tarfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from catalogs import catalog_with
from testbed import KIB, close_all, make_dataset, python, workload

from milkweed.abi.layout import CATALOG_FORMAT
from milkweed.abi.settings import Dataset, Settings
from milkweed.base.files import make_private
from milkweed.catalog import KeptCatalog, Survey
from milkweed.sources import KEPT_ENDING


def has_listed_afresh(cluster, node):
    return "using the kept catalog" not in (cluster.folder / f"log-{node}").read_text()


@pytest.fixture
def job(cluster, small_files):
    """Runs one on a node of its own, and returns whether it scanned."""
    nodes = iter(range(99))
    options = ["--immutable", "--pool", cluster.folder / "pool", "--listen", "127.0.0.1"]

    def run(command=("true",), more=()):
        time.sleep(0.03)
        node = next(nodes)
        cluster.node(small_files, command, node, options=[*options, "--strict", *more]).finish()
        return has_listed_afresh(cluster, node)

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
    assert f"forgot: the listing of {small_files}" in cluster.milkweed(*clean, small_files).finish()
    assert not kept_in(cluster)


def test_a_name_that_it_lacks_is_absent_until_the_job_adds_it(job, cluster, small_files):
    puppet = cluster.puppet(
        small_files, options=[*job.options, "--strict", "--exclude", "class-001"]
    )
    puppet("await_lease(), os.stat(D + '/class-000')")  # which shows that it is the listed disk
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


def stored(version):
    return Path(__file__).with_name(f"catalog-{version}.bin").read_bytes()


@pytest.mark.parametrize("version", range(1, CATALOG_FORMAT + 1))
def test_every_format_opens(tmp_path, version):
    """Never regenerate one: a new format gets a new file beside them."""
    catalog = catalog_with(Survey(memoryview(stored(version))), tmp_path / "catalog")
    file = catalog.identity_of(catalog.find(b"/data/small"))
    assert (file.size, file.ino, file.mtime, len(catalog.pieces)) == (40, 7, 10**18 + 1, 5)


def test_what_an_earlier_release_kept_is_found_with_its_code(tmp_path):
    """The name is the one that commit 29c2036 gives, and a catalog's id is its first word."""
    kept = make_private(tmp_path, KEPT_ENDING) / "catalog1-3993ccf3358a019c"
    kept.write_bytes(stored(1))
    kept.with_suffix(".used1").write_bytes(stored(1)[:8] + struct.pack("<Q", 4))
    settings = Settings((Dataset(Path("/data")),), (), 0, kept_catalogs=tmp_path)
    unchanged = SimpleNamespace(
        all_packed=dict, is_mount_point=lambda _: False, identify_again=lambda listed: listed
    )
    catalogs = KeptCatalog(settings, unchanged, 0)
    survey = catalogs.load()
    used = catalogs.code_last_used(survey.id, len(survey.entries))
    assert list(map(survey.path_of, used)) == [b"/data/small"]


def test_a_write_ends_the_promise_for_jobs_with_other_filters_too(job, small_files, cluster):
    job()
    job(["sh", "-c", f"echo new >{next(small_files.glob('*/*'))}"], ["--exclude", "nothing"])
    assert not kept_in(cluster)


class Project:
    """Has data that is promised to be immutable, and results that are not."""

    def __init__(self, cluster):
        self._cluster, self._node = cluster, -1
        self.data = make_dataset(cluster.folder / "project/data", 80, KIB, per_folder=40)
        (self.data / ".lock").touch()
        self.results = make_dataset(cluster.folder / "project/results", 40, KIB)
        self.datasets = [f"{self.data}:immutable", self.results]
        self.before = ()

    def run(self, code="pass"):
        """On a node of its own. Returns whether the immutable dataset had to be listed."""
        time.sleep(0.03)
        self._node += 1
        pool = ["--strict", "--pool", self._cluster.folder / "pool", "--listen", "127.0.0.1"]
        *others, last = self.datasets
        process = self._cluster.node(
            last,
            python(code),
            self._node,
            options=[*pool, *others],
            before=self.before,
            cwd=self.data.parent,
        )
        self.output, self.summary = process.finish(), process.stderr
        return has_listed_afresh(self._cluster, self._node)


@pytest.fixture
def project(cluster):
    return Project(cluster)


def test_the_promise_is_for_one_dataset_alone(project):
    assert project.run("open('results/class-000/own', 'w').write('own')")
    (project.results / "class-000/other").write_text("other")
    assert not project.run(
        "print(*(open(f'results/class-000/{n}').read() for n in ('own', 'other')))"
    )
    assert project.output == "own other"


def test_an_immutable_dataset_may_lie_inside_another(project):
    project.datasets[1] = project.data.parent
    assert project.run("open('log', 'w').write('first')")
    (project.data.parent / "log").write_text("second")
    assert not project.run("print(open('log').read())")
    assert project.output == "second"


@pytest.mark.parametrize("promise", ["", ":immutable"])
@pytest.mark.parametrize("place", ["more", "data/more"])
def test_an_archive_beside_it_or_in_it_does_not_end_it(project, cluster, place, promise):
    with tarfile.open(archive := cluster.folder / "more.tar", "w") as out:
        out.add(project.results, "packed")
    project.datasets.append(f"{place}={archive}{promise}")
    count = f"""
        import glob, subprocess
        found = subprocess.check_output(["find", "{place}", "-type", "f"]).split()
        print(len(glob.glob("data/class-*/*")), len([open(path, "rb").read() for path in found]))
    """
    assert [project.run(count) for _ in range(3)] == [True, False, False]
    assert project.output == "80 40"


HARMLESS = {
    "a lock as uv takes it": """
        import fcntl, os
        fcntl.flock(os.open("data/.lock", os.O_RDWR | os.O_CREAT, 0o666), fcntl.LOCK_EX)
    """,
    "a journal that comes and goes": """
        import os, sqlite3, time
        database = sqlite3.connect("data/index.db")
        database.execute("insert into samples values (1)")
        assert os.path.exists("data/index.db-journal")
        time.sleep(1.5)  # so that the agent looks meanwhile
        database.rollback()
    """,
}


@pytest.mark.parametrize("what", HARMLESS)
def test_what_changes_nothing_does_not_end_it(project, what):
    make = "import sqlite3; sqlite3.connect('index.db').execute('create table samples (n)')"
    subprocess.run(python(make), check=True, cwd=project.data)
    assert [project.run(HARMLESS[what]) for _ in range(2)] == [True, False]
    assert "kept listing" not in project.summary and not project.run()


def test_an_unreadable_file_does_not_end_it(project):
    if not os.geteuid():
        project.before = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    (project.data / "class-000/0000003.private").write_text("private")
    (project.data / "class-000/0000003.private").chmod(0)
    read = """
        import pathlib
        for path in pathlib.Path("data").glob("*/*"):
            try:
                path.read_bytes()
            except PermissionError:
                print(path.name)
    """
    assert [project.run(read), project.run(read), project.output] == [
        True,
        False,
        "0000003.private",
    ]
    assert "kept listing" not in project.summary and not project.run()


@pytest.mark.parametrize("is_the_first_job", [True, False])
@pytest.mark.parametrize(("written", "named"), [(".lock", ".lock"), ("class-001/new", "class-001")])
def test_a_real_write_ends_it_and_the_summary_says_where(
    project, cluster, written, named, is_the_first_job
):
    assert is_the_first_job or project.run()
    project.run(f"open('data/{written}', 'w').write('new')")
    assert f"kept listing has ended, since '{project.data / named}' has changed" in project.summary
    assert not kept_in(cluster)
