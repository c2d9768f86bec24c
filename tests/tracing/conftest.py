import pytest


@pytest.fixture
def data(tmp_path):
    """A dataset of one file, whose lines have ten bytes."""
    folder = tmp_path / "data"
    folder.mkdir()
    (folder / "file").write_text("123456789\n" * 100)
    return folder


@pytest.fixture
def output(tmp_path):
    return tmp_path / "trace"
