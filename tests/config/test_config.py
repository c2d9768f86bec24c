from pathlib import Path

import pytest

from milkweed.abi.settings import Tier
from milkweed.config.storage import tier_directories
from milkweed.errors import UsageError


def test_flags_beat_variables_beat_the_named_file_the_users_and_the_sites(resolved, export):
    Path("home/.config/milkweed").mkdir(parents=True)
    Path("site.toml").write_text(
        "linger = 1\nmemory = 1\njoin_timeout = 1\nnodes = 1\nquiet = true"
    )
    Path("home/.config/milkweed/config.toml").write_text(
        "linger = 2\nmemory = 2\njoin-timeout = 2\nnodes = 2"
    )
    Path("job.toml").write_text("linger = 3\nmemory = 3\njoin_timeout = 3")
    export(MILKWEED_CONFIG="job.toml", MILKWEED_LINGER=4, MILKWEED_MEMORY=4)
    got = resolved(linger="5").settings
    assert (got.linger, got.memory, got.join_timeout, got.nodes, got.quiet) == (5, 4, 3, 2, True)


def test_lists_in_variables_are_split_at_commas_and_replace_a_files(resolved, export):
    Path("site.toml").write_text('cache = "/site:1G"\nquiet = true')
    export(MILKWEED_CACHE="/a:1K, /b:2K", MILKWEED_EXCLUDE="*.tmp,a b/*", MILKWEED_QUIET="no")
    got = resolved().settings
    assert got.tiers == (Tier(Path("/a"), 1024), Tier(Path("/b"), 2048))
    assert (got.exclude, got.quiet) == (("*.tmp", "a b/*"), False)
    assert tier_directories({}) == [Path("/a"), Path("/b")]


def test_a_bad_variable_is_named(resolved, export):
    export(MILKWEED_STRICT="maybe")
    with pytest.raises(UsageError, match="MILKWEED_STRICT: 'maybe'"):
        resolved()


def test_a_sites_file_may_use_variables_that_only_jobs_have(resolved, export):
    Path("site.toml").write_text('cache = ["/local/${JOB_DISK}/c:1G"]')
    outside = resolved()
    assert "$JOB_DISK is not set" in outside.notes[0]
    assert "site.toml" not in outside.origins["tiers"]
    export(JOB_DISK="7")
    assert resolved().settings.tiers == (Tier(Path("/local/7/c"), 1 << 30),)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(resolved, encoding):
    Path("site.toml").write_bytes('memory = "110 GB"\r\nlinger = "7"\r\n'.encode(encoding))
    got = resolved().settings
    assert (got.memory, got.linger) == (110 << 30, 7)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"cach = '/c'", "unknown key 'cach': did you mean cache"),
        (b"[milkweed]\nnodes = 2", "unknown key 'milkweed'"),
        (b"memory = 4G", "not valid TOML.*line 1"),
        (b"memory = ['1G']", "memory takes a single value"),
        (b"memory = 1.5", "'1.5' is not a size"),
        (b"nodes = 0", "nodes in .*site.toml"),
        (b"pool = false", "pool takes DIR, not true or false"),
        pytest.param(b"cache = " + b"[" * 5000, "nested too deeply", id="deep"),
        (b"join_timeout = 1\njoin-timeout = 2", "given twice"),
        (b"\npool = '/caf\xe9'", "line 2 is not UTF-8"),
    ],
)
def test_a_mistake_names_the_file_and_the_cause(resolved, content, cause):
    Path("site.toml").write_bytes(content)
    with pytest.raises(UsageError, match=cause) as caught:
        resolved()
    assert "site.toml" in str(caught.value)
