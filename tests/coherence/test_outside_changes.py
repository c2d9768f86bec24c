"""A job sees what others change: at once if it checks or synchronises, and else by the sweep."""

import subprocess
import time

import pytest
from testbed import pad_to_bulk, python, wait_until

CHANGES = {
    "edited in place": ("printf stop 1<> control", "read('control') == 'stop'"),
    "replaced": ("printf stop > new; mv new control", "read('control') == 'stop'"),
    "appended to": ("echo more >> control", "os.stat(f'{D}/control').st_size > 4"),
    "deleted": ("rm control", "not os.path.exists(f'{D}/control')"),
    "a link turned": ("ln -sfn step-2 latest", "read('latest/weights') == 'two'"),
}


@pytest.fixture
def data(tmp_path):
    files = {"control": "work", "step-1/weights": "one", "step-2/weights": "two"}
    for name, text in files.items():
        (path := tmp_path / "project/data" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    (tmp_path / "project/data/latest").symlink_to("step-1")
    return tmp_path / "project/data"


def in_bulk(cluster, data, nodes=1):
    for folder in (data, data / "step-1", data / "step-2"):
        pad_to_bulk(folder)
    time.sleep(0.1)
    puppets = cluster.puppets(data, nodes)
    for puppet in puppets:
        code = "use_in_bulk(); read('latest/weights'); is_believed('control')"
        wait_until(lambda: puppet(code), "trust")  # noqa: B023
    return puppets


@pytest.mark.parametrize("name", CHANGES)
def test_a_checked_file_is_seen_at_once(cluster, data, name):
    change, has_changed = CHANGES[name]
    [puppet] = cluster.puppets(data, 1)
    assert not puppet(f"use_in_bulk(); {has_changed}")
    subprocess.run(change, shell=True, cwd=data, check=True)
    assert puppet(has_changed)


@pytest.mark.parametrize("name", CHANGES)
def test_a_bulk_file_that_is_polled_is_seen_by_the_sweep(cluster, data, name):
    change, has_changed = CHANGES[name]
    [puppet] = in_bulk(cluster, data)
    assert not puppet(has_changed)
    subprocess.run(change, shell=True, cwd=data, check=True)
    wait_until(lambda: puppet(has_changed), "the sweep", 20)


SYNCHRONISATIONS = {
    "a flag in the data": "os.stat(f'{D}/done')",
    "a flag above it": "os.stat(f'{D}/../done')",
    "a flag that is read": "read('done')",
    "a flag in a listing": "os.listdir(D)",
    "a lock": "import fcntl; fcntl.flock(open(f'{D}/../lock', 'w'), fcntl.LOCK_EX)",
    "a POSIX lock": "import fcntl; fcntl.lockf(open(f'{D}/lock', 'w'), fcntl.LOCK_EX)",
}


@pytest.mark.parametrize("way", SYNCHRONISATIONS)
def test_every_node_sees_what_came_before_a_flag_or_a_lock(cluster, data, way):
    waiter, other = in_bulk(cluster, data, 2)
    (data / "step-2/weights").write_text("new")
    if "flag" in way:
        ((data.parent if "above" in way else data) / "done").write_text("done")
    waiter(SYNCHRONISATIONS[way])
    assert [puppet("read('step-2/weights')") for puppet in (other, waiter)] == ["new"] * 2


def test_the_jobs_own_log_above_its_data_raises_no_doubt(cluster, data):
    logger, other = in_bulk(cluster, data, 2)
    for _ in range(3):
        logger("print('a step', file=open(f'{D}/../train.log', 'a'), flush=True)")
        other("os.stat(f'{D}/../train.log')")
    assert [puppet("is_believed('control')") for puppet in (logger, other)] == [True] * 2


def test_a_program_with_no_shim_is_seen_on_every_node(cluster, data):
    writer, reader = in_bulk(cluster, data, 2)
    assert not writer("os.system(f'env -i /bin/sh -c \"printf stop > {D}/control\"')")
    assert reader("is_believed('step-1/weights'), read('control')") == [True, "stop"]


@pytest.mark.parametrize("is_bulk", [False, True])
def test_a_lock_on_a_file_opened_for_reading_excludes_everybody(cluster, data, is_bulk):
    holder, other = in_bulk(cluster, data, 2) if is_bulk else cluster.puppets(data, 2)
    lock = "import fcntl; fcntl.flock(f := open(f'{D}/control'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    holder(lock)
    assert other.errno(lock) == "EAGAIN"
    assert subprocess.run(["flock", "--nonblock", data / "control", "true"]).returncode == 1


def test_reading_a_file_again_keeps_the_process_s_posix_lock(cluster, data):
    [puppet] = in_bulk(cluster, data)
    puppet("import fcntl; fcntl.lockf(f := open(f'{D}/control'), fcntl.LOCK_SH)")
    assert puppet("(again := open(f'{D}/control')).read()") == "work"
    take = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    assert (
        b"BlockingIOError"
        in subprocess.run(python(take, data / "control"), capture_output=True).stderr
    )


@pytest.mark.parametrize("is_bulk", [False, True])
def test_a_reader_that_comes_back_to_the_end_sees_what_was_appended(cluster, data, is_bulk):
    [puppet] = in_bulk(cluster, data) if is_bulk else cluster.puppets(data, 1)
    assert puppet("(log := open(f'{D}/control')).read()") == "work"
    with open(data / "control", "a") as file:
        file.write(" more")
    assert wait_until(lambda: puppet("log.read()"), "the rest", 5) == " more"


def test_installed_packages_are_looked_at_by_each_new_process(cluster, tmp_path):
    (module := tmp_path / "env/site-packages/thing/version.txt").parent.mkdir(parents=True)
    module.write_text("1")
    [puppet] = cluster.puppets(tmp_path / "env", 1)
    code = "use_in_bulk(); is_believed('site-packages/thing/version.txt')"
    wait_until(lambda: puppet(code), "the listing")
    module.write_text("2")
    (tmp_path / "env/site-packages/thing-2.dist-info").mkdir()
    assert puppet(f"os.popen('cat {module}').read()") == "2"


def test_a_flag_that_the_job_made_and_an_outsider_removes(cluster, data):
    [puppet] = in_bulk(cluster, data)
    puppet("Path(D, 'request').touch()")
    (data / "step-2/weights").write_text("new")
    (data / "request").unlink()
    assert puppet("os.path.exists(f'{D}/request'), read('step-2/weights')") == [False, "new"]


def test_a_flag_that_the_job_removed_and_an_outsider_makes_again(cluster, data):
    [puppet] = in_bulk(cluster, data)
    puppet("os.unlink(f'{D}/control')")
    (data / "step-2/weights").write_text("new")
    (data / "control").touch()
    assert puppet("os.path.exists(f'{D}/control'), read('step-2/weights')") == [True, "new"]


@pytest.mark.parametrize("take", ["open(f'{D}/turn', 'x').close()", "os.mkdir(f'{D}/turn')"])
def test_a_name_that_is_created_exclusively_is_a_lock(cluster, data, take):
    (data / "turn").touch()
    [puppet] = in_bulk(cluster, data)
    assert puppet.errno(take) == "EEXIST"
    (data / "step-2/weights").write_text("new")
    (data / "turn").unlink()
    assert puppet(f"{take}; read('step-2/weights')") == "new"
