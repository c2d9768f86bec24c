"""docs/sites.md under real Slurm and Lmod, with two users."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from launchers.simulated import EXAMPLES, ROOT, SimulatedCluster, need
from testbed import MIB, make_dataset

LMOD = "/usr/share/lmod/lmod/init/bash"
ANN, BOB = "daemon", "nobody"  # Slurm wants users that the machine has


@pytest.fixture(scope="module")
def site():
    """Gives the cluster, and a folder that all users see, with milkweed installed in it."""
    need("slurmd", "slurmctld", "munged", "setpriv")
    if os.geteuid() != 0 or not os.path.exists(LMOD):
        pytest.skip("this needs root and Lmod")
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        (folder := Path(name)).chmod(0o755)
        _install(folder / "prefix")
        config = (EXAMPLES / "site/config.toml").read_text().replace("500G", "20M")
        (folder / "etc/milkweed").mkdir(parents=True)
        (folder / "etc/milkweed/config.toml").write_text(config)
        for user in (ANN, BOB):
            (folder / user).mkdir()
            shutil.chown(folder / user, user)
        with closing(SimulatedCluster("--slurm", "--nodes", "1")) as cluster:
            overlay = f"mount -t overlay -o lowerdir={folder}/etc:/etc etc /etc"
            hosts = "mount --bind /run/cluster/hosts /etc/hosts"
            cluster.run("sh", "-c", f"{overlay}; {hosts}; {_opening_up()}", node="node1")
            yield cluster, folder


def _opening_up():
    """The tests' Python may lie in root's home. A mount shows it to the users, on one node only."""
    lines = []
    for path in {Path(sys.base_prefix), Path(sys.prefix), ROOT}:
        for closed in (each for each in path.parents if not each.stat().st_mode & 0o001):
            lines.append(f"mount --bind {path} /mnt; mount -t tmpfs -o mode=755 none {closed}")
            lines.append(f"mkdir -p {path}; mount --move /mnt {path}")
    return "; ".join(lines) or "true"


def _install(prefix):
    (prefix / "command").mkdir(parents=True)
    (prefix / "modules").mkdir()
    (prefix / "command/milkweed").symlink_to(Path(sysconfig.get_path("scripts"), "milkweed"))
    shutil.copy(EXAMPLES / "site/milkweed.lua", prefix / "modules")


def as_user(site, user, script):
    cluster, folder = site
    loaded = f". {LMOD}; module use {folder}/prefix/modules; module load milkweed; {script}"
    become = ["setpriv", f"--reuid={user}", "--regid=65534", "--clear-groups"]
    plain = ["env", f"--chdir={folder}", "PATH=/usr/bin:/bin", f"HOME={folder / user}"]
    return cluster.run(*become, *plain, "srun", "bash", "-c", loaded)


def read_all(dataset, stats):
    return (
        f"milkweed run --stats {stats} {dataset} -- sh -c 'cat {dataset}/*/* | wc -c'; cat {stats}"
    )


def test_two_users_share_public_data_and_one_ceiling_and_root_cleans_up(site):
    cluster, folder = site
    public = make_dataset(folder / "public", 24, MIB)
    (public / "private").write_bytes(bytes(MIB))
    (public / "private").chmod(0o600)
    staged = cluster.run("srun", "milkweed", "stage", "--cache", "/var/tmp/public", public)
    assert "left 1 copies out" in staged.stderr
    for user in (ANN, BOB):
        read = as_user(site, user, read_all(public, f"{user}/stats"))
        assert read.stdout.startswith(str(24 * MIB))
        assert '"bytes_from_source": 0,' in read.stdout, read.stderr

    def held():
        sizes = cluster.run("sh", "-c", "du -sk /var/tmp/milkweed-[0-9]* | cut -f1", node="node1")
        return sum(map(int, sizes.stdout.split())) << 10

    for user in (ANN, BOB):
        own = make_dataset(folder / f"of-{user}", 16, MIB)
        sized = f"export MILKWEED_CACHE=/var/tmp:1G; {read_all(own, f'{user}/stats')}"
        assert "/etc/milkweed/config.toml" in as_user(site, user, sized).stderr
    assert 17 * MIB < held() <= 21 * MIB
    assert "denied" in as_user(site, BOB, "ls /var/tmp/milkweed-1/ || true").stderr

    status = cluster.run("milkweed", "status", node="node1").stdout
    assert f"of-{ANN}" in status and f"of-{BOB}" in status
    epilog = ["env", f"MILKWEED_PREFIX={folder}/prefix", EXAMPLES / "site/epilog.sh"]
    cluster.run(*epilog, node="node1")
    assert held() > 17 * MIB
    cluster.run("env", "MILKWEED_AGE=0s", *epilog, node="node1")
    assert held() < MIB
    assert '"bytes_from_source": 0,' in as_user(site, BOB, read_all(public, f"{BOB}/stats")).stdout


def test_roots_clean_follows_no_link_that_a_user_has_planted(tmp_path):
    if os.geteuid() != 0:
        pytest.skip("this needs root")
    store = f"store2-{'0' * 16}-0"
    (bait := tmp_path / "elsewhere" / store / "0" / ("0" * 32)).parent.mkdir(parents=True)
    bait.touch()
    (tmp_path / "tier/milkweed-2" / store).mkdir(parents=True)
    (tmp_path / "tier/milkweed-3").mkdir()
    (tmp_path / "tier/milkweed-1").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "tier/milkweed-2" / store / "0").symlink_to(bait.parent)
    (tmp_path / "tier/milkweed-3" / store).symlink_to(bait.parent.parent)
    words = [sys.executable, "-m", "milkweed", "clean", "--all-users", "--cache", tmp_path / "tier"]
    subprocess.run(words, check=True, capture_output=True)
    assert bait.exists()
