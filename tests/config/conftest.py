import os

import pytest

from milkweed.config import given
from milkweed.config.resolution import resolve

FOREIGN = (
    *("MILKWEED_", "MONARCH_", "SLURM_", "OMPI_", "PMI", "MPI_", "PBS_", "PET_", "TORCHELASTIC_"),
    *("TF_CONFIG", "WRKS_ADDRS", "TASK_ID", "XDG_", "SCRATCH", "WORK", "LOCAL", "L_SCRATCH"),
    *("LSB_", "__LSF_", "SNIC_"),
)


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch, tmp_path):
    """No launcher, variable or configuration file of whoever runs the tests."""
    for name in list(os.environ):
        if name.startswith(FOREIGN):
            monkeypatch.delenv(name)
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(given, "SITE_FILE", tmp_path / "site.toml")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PWD", str(tmp_path))


@pytest.fixture
def export(monkeypatch):
    def export(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return export


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture
def resolved(data):
    def resolved(*command, **flags):
        return resolve({"listen": "127.0.0.1", **flags}, [str(data)], command)

    return resolved
