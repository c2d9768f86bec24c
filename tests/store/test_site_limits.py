"""What /etc/milkweed/config.toml offers and allows. tests/launchers/test_site.py has real users."""

import tempfile
from pathlib import Path

import pytest
from testbed import KIB, MIB, MILKWEED, copies_in, disk_use, make_dataset, reads_in, workload


@pytest.fixture
def with_site(cluster, unshared):
    """Returns the words that run a command under a site's file with that text."""

    def with_site(text):
        layers = cluster.folder / "etc"
        (layers / "upper/milkweed").mkdir(parents=True)
        (layers / "work").mkdir()
        (layers / "upper/milkweed/config.toml").write_text(text)
        options = f"lowerdir=/etc,upperdir={layers}/upper,workdir={layers}/work"
        return [*unshared, "sh", "-ec", f'mount -t overlay -o {options} etc /etc; exec "$@"', "-"]

    return with_site


@pytest.mark.parametrize("lacks", ["nothing", "private files", "deleted copies"])
def test_what_the_public_tier_lacks_is_cached_as_usual(cluster, with_site, lacks):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        data, public = make_dataset(Path(folder, "data"), 100, 8 * KIB), cluster.folder / "public"
        for path in sorted(data.glob("*/*"))[::2] if lacks == "private files" else ():
            path.chmod(0o640)
        site = with_site(f'public = "{public}"')
        cluster.start([*site, *MILKWEED, "stage", "--cache", public, data]).finish()
        for path in copies_in(public)[::2] if lacks == "deleted copies" else ():
            path.unlink()
        with reads_in(data) as reads:
            cluster.node(data, workload(data, "--epochs", 3), before=site).finish()
    missing = 0 if lacks == "nothing" else 50
    assert reads.total() == len(copies_in(cluster.cache())) == missing
    assert len(copies_in(public)) == 100 - missing


def test_keep_holds_for_a_tier_in_memory_too(cluster, with_site, shards):
    site = with_site('[limits]\nkeep = "3M"')
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        run = ["run", "--cache", f"{memory}:100M", shards, "--", *workload(shards)]
        cluster.start([*site, *MILKWEED, *run]).finish()
        assert disk_use(Path(memory)) == 3 * MIB
