import os
import socket

import pytest
from testbed import finish_all, python

from milkweed.errors import UsageError
from milkweed.sources.mount_point import make_directory, make_link, mount_point


@pytest.mark.parametrize("exists", [False, True])
def test_the_last_to_leave_puts_it_back(tmp_path, exists):
    directory = tmp_path / "a" / "b"
    if exists:
        directory.mkdir(parents=True)
    before = list(tmp_path.rglob("*"))
    first = mount_point(directory)
    first.__enter__()
    (directory / "x/y").mkdir(parents=True)
    with mount_point(directory):
        first.__exit__(None, None, None)
        assert (directory / "x/y").is_dir()
    assert list(tmp_path.rglob("*")) == before


def test_a_guest_from_another_host_is_not_taken_for_dead(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, mount_point(tmp_path):
        (tmp_path / "x").mkdir()
        patch.setattr(socket, "gethostname", lambda: "another")
        with mount_point(tmp_path):
            pass
        assert (tmp_path / "x").is_dir()
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("make", ["touch", "mkdir"])
def test_a_directory_in_use_is_refused_and_untouched(tmp_path, make):
    getattr(tmp_path / "mine", make)()
    with pytest.raises(UsageError, match="not empty"), mount_point(tmp_path):
        pass
    assert os.listdir(tmp_path) == ["mine"]


def test_a_file_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="Not a directory"), mount_point(tmp_path / "file"):
        pass


def test_a_file_put_there_from_outside_survives(tmp_path):
    with mount_point(tmp_path / "data"):
        (tmp_path / "data/a").mkdir()
        (tmp_path / "data/a/notes").write_text("mine")
    assert (tmp_path / "data/a/notes").read_text() == "mine"


def test_only_our_own_links_are_deleted_and_the_mode_comes_back(tmp_path):
    tmp_path.chmod(0o750)
    with mount_point(tmp_path):
        make_directory(os.fsencode(tmp_path / "a"))
        make_link(b"a", os.fsencode(tmp_path / "ours"))
        (tmp_path / "a/mine").symlink_to("..")
        assert tmp_path.stat().st_mode & 0o777 == 0o350
    assert os.listdir(tmp_path) == ["a"] and os.listdir(tmp_path / "a") == ["mine"]
    assert tmp_path.stat().st_mode & 0o777 == 0o750


def test_guests_who_come_and_go_never_lose_their_directories(tmp_path, cluster):
    code = """
        import random, sys, time
        from pathlib import Path
        from milkweed.sources.mount_point import mount_point

        directory = Path(sys.argv[1])
        for _ in range(150):
            with mount_point(directory):
                (directory / "x/y").mkdir(parents=True, exist_ok=True)
                time.sleep(random.random() / 1000)
                assert (directory / "x/y").is_dir()
            time.sleep(random.random() / 100)
        """
    finish_all([cluster.start(python(code, tmp_path / "a/b")) for _ in range(4)])
    assert not (tmp_path / "a").exists()
