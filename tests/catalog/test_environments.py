"""A Python environment as a dataset."""

import compileall
import os
import shutil
import sys
import time

import pytest
from source_reads import files_read_in
from testbed import close_all, finished_copies_in, opens_in, python, wait_until

from milkweed.abi.settings import Dataset
from milkweed.config import interpreter

USED, MODULES = 30, 60
DOUBTS = """
    from milkweed.abi.session import SessionDirectory
    SessionDirectory(Path(os.environ["MILKWEED_SESSION"])).state.trust.doubt_count
"""


@pytest.fixture
def site(cluster):
    """Deeper than the directories that a kept catalog is checked by."""
    root = cluster.folder / "env"
    for number in range(60):
        (root / f"share-{number}").mkdir(parents=True)
    (package := root / "lib/python3.11/site-packages/pkg").mkdir(parents=True)
    for name in ["__init__", *(f"m{n}" for n in range(MODULES))]:
        (package / f"{name}.py").write_text(f"name = {name!r}")
    return package.parent


def importing(site, count=USED):
    return f"""
        import sys
        sys.path.insert(0, {str(site)!r}); sys.dont_write_bytecode = False
        [__import__(f"pkg.m{{n}}") for n in range({count})] and None
    """


def run(cluster, site, code, node=0):
    time.sleep(0.03)
    options = ["--immutable", "--pool", cluster.folder / "pool", "--listen", "127.0.0.1"]
    return cluster.node(site.parents[2], python(code), node, options=options).finish()


def test_only_what_is_touched_is_fetched_and_the_next_job_fetches_that_first(cluster, site):
    (site / "unused").mkdir()
    (site / "unused/__init__.py").write_text("name = 'unused'")
    compileall.compile_dir(site, quiet=1)
    with files_read_in(site) as read:
        run(cluster, site, importing(site))
    # A package imports most of its own modules, so their bytecode comes together.
    assert {os.path.dirname(path) for path in read} == {f"{site}/pkg/__pycache__"}
    options = ["--immutable", "--pool", cluster.folder / "pool", "--listen", "127.0.0.1"]
    puppet = cluster.puppet(site.parents[2], 1, options=options)
    wait_until(lambda: len(finished_copies_in(cluster.cache(1))) == MODULES + 1, "the bulk fetch")
    with opens_in(site) as opens:
        puppet(importing(site))
    assert not opens
    close_all([puppet])


@pytest.mark.parametrize("is_stale", [False, True])
def test_bytecode_waits_for_no_node_and_turns_nothing_off(cluster, site, is_stale):
    if is_stale:
        compileall.compile_dir(site, quiet=1)
        for path in site.glob("pkg/*.py"):
            path.write_text(path.read_text() + "  # edited")
    time.sleep(0.03)
    writer, other = cluster.puppets(site.parents[2], 2, options=["--immutable"])
    other("[p.read_bytes() for p in Path(D).rglob('*.py*')] and None")
    writer("[p.read_bytes() for p in Path(D).rglob('*.py*')] and None")
    doubts = other(DOUBTS)
    writer(importing(site))
    # Whoever lists the package finds that it has gained a directory.
    assert other(DOUBTS) - doubts <= (0 if is_stale else 2)
    assert len([*site.glob("pkg/__pycache__/*.pyc")]) >= USED + 1
    assert "__pycache__" in writer(f"os.listdir('{site}/pkg')")
    fresh = (site / f"pkg/__pycache__/m0.{sys.implementation.cache_tag}.pyc").read_bytes()
    assert writer("Path(sys.modules['pkg.m0'].__cached__).read_bytes().hex()") == fresh.hex()
    with opens_in(site) as opens, files_read_in(site) as read:
        writer("[p.read_bytes() for p in Path(D).rglob('*.py')] and None")
    assert not [path for path in (*read, *(opens if is_stale else ())) if path.endswith(".py")]
    other(importing(site, MODULES))
    close_all([writer, other])


def test_new_bytecode_is_in_the_next_job_s_catalog(cluster, site):
    for _ in range(3):
        run(cluster, site, importing(site))
    assert (
        cluster.stats()["reads_from_node"] == USED + 1 and not cluster.stats()["bytes_from_source"]
    )


def test_an_install_between_jobs_is_noticed(cluster, site):
    run(cluster, site, "pass")
    (site / "fresh.py").write_text("print('installed')")
    assert (
        run(cluster, site, f"import sys; sys.path.insert(0, '{site}'); import fresh") == "installed"
    )


def test_the_tip_is_for_an_uncached_environment_on_the_network(site, monkeypatch):
    (program := site.parents[2] / "bin/torchrun").parent.mkdir()
    shutil.copy("/bin/true", program)
    (program.parents[1] / "pyvenv.cfg").touch()
    assert not interpreter.tip_for([str(program)], [])
    monkeypatch.setattr(interpreter, "is_on_the_network", lambda path: True)
    assert f"every node imports from {site.parents[2]}" in interpreter.tip_for([str(program)], [])
    assert not interpreter.tip_for([str(program)], [Dataset(site.parents[3])])
    assert not interpreter.tip_for(["cat"], [])


def test_other_files_in_a_new_bytecode_cache_are_seen_at_once(cluster, site):
    """Numba keeps its compiled functions there."""
    time.sleep(0.03)
    puppets = cluster.puppets(site.parents[2], 2, options=["--immutable"])
    index = f"Path('{site}/pkg/__pycache__/m0.nbi')"
    puppets[0](f"{index}.parent.mkdir(); {index}.write_text('compiled')")
    for puppet in puppets:
        assert puppet(f"{index}.read_text()") == "compiled"
        puppet(f"os.makedirs({index}.parent, exist_ok=True)")
    close_all(puppets)
