"""What `milkweed.ray` decides in the driver, before it meets a cluster."""

from pathlib import Path

import pytest

from milkweed.errors import UsageError


@pytest.fixture
def cache():
    pytest.importorskip("ray")
    from milkweed.ray import Cache

    return Cache


def preloads(cache):
    entries = cache.runtime_env["env_vars"]["LD_PRELOAD"].split(":")
    return [Path(entry).stem.removeprefix("libmilkweed-") for entry in entries]


def test_a_bucket_s_tasks_preload_the_s3_shim_too(cache, data):
    assert preloads(cache(data)) == ["${LD_PRELOAD}", "shim"]
    assert preloads(cache(data, "/mnt/x=s3://bucket")) == ["${LD_PRELOAD}", "virtual", "shim"]


def test_relative_datasets_start_at_the_driver_s_directory(cache, tmp_path):
    datasets = cache("data", "~/data", "x=s3://bucket/a")._datasets
    assert datasets == [f"{tmp_path}/{name}" for name in ("data", "home/data", "x=s3://bucket/a")]


@pytest.mark.parametrize("name", ["pool", "share"])
def test_an_option_that_ray_decides_is_refused(cache, data, name):
    with pytest.raises(UsageError, match=f"unknown option '{name}'"):
        cache(data, **{name: "shared"})


def test_workers_are_told_which_datasets_to_wait_for(cache, data):
    variables = cache(data, "/mnt/x=s3://bucket").runtime_env["env_vars"]
    assert variables["MILKWEED_AWAITED"].splitlines()[1:] == [f"r{data}", "v/mnt/x"]
