"""What the report says left the source, against the reads that the kernel saw there."""

import json
import shutil
import tarfile
from contextlib import closing

import pytest
from testbed import HERE, Cluster, finish_all, make_dataset, python, reads_in
from traced_jobs import analysed, milkweed, needs, record, run_cached, workload_commands

pytestmark = needs("polars", "plotly", "jinja2")
SIZE = 20 << 10


@pytest.fixture
def data(tmp_path):
    return make_dataset(tmp_path / "data", 600, SIZE)


@pytest.mark.parametrize(
    ("order", "cache"), [("own-order", "3M"), ("in-step", "8M"), ("reshuffled-shard", "8M")]
)
def test_prefetching_and_reads_with_no_room_each_count_once(data, tmp_path, order, cache):
    commands = workload_commands(data, tmp_path, order, 2, epochs=2)
    with reads_in(data) as reads:
        run_cached(data, tmp_path, commands, cache, "0")

    done = milkweed("report", tmp_path / "cached", "--format", "json")

    (found,) = json.loads((tmp_path / "cached/report.json").read_text())["traces"]
    assert found["bytes_from_source"] == pytest.approx(reads.total() * SIZE, rel=0.01)
    assert found["bytes_from_source"] > found["traffic"]["bytes_by_tier"]["source"]
    assert "left the source, prefetching included" in " ".join(done.stdout.split())


def test_without_the_cache_it_is_all_that_was_read(data, tmp_path):
    record(data, tmp_path / "trace", *workload_commands(data, tmp_path, "own-order", 2, epochs=1))

    assert analysed(tmp_path / "trace").bytes_from_source == 2 * 600 * SIZE


def test_ranks_that_share_an_agent_count_it_once(data, tmp_path):
    options = ["--strict", "--trace", tmp_path / "trace"]
    with closing(Cluster(tmp_path)) as cluster:
        commands = workload_commands(data, tmp_path, "own-order", 2, epochs=1)
        step = {"SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_NODES": "1"}
        for rank, command in enumerate(commands):
            cluster.node(data, command, options=options, env=step | {"SLURM_PROCID": str(rank)})
        finish_all(cluster.processes)

    parts = [json.loads(part.read_text()) for part in tmp_path.glob("trace/*/part.json")]
    assert parts[0]["agent_reads"]["agent"] == parts[1]["agent_reads"]["agent"]
    job = analysed(tmp_path / "trace")
    assert (job.bytes_from_source, job.bytes_from_source_is_complete) == (600 * SIZE, True)

    manifest = next((tmp_path / "trace").glob("*/part.json"))
    for spoilt in (json.dumps(json.loads(manifest.read_text()) | {"agent_reads": None}), "{"):
        manifest.write_text(spoilt)
        assert not analysed(tmp_path / "trace").bytes_from_source_is_complete


def test_what_a_node_fetches_for_others_after_its_command_counts(tmp_path):
    data = make_dataset(tmp_path / "data", 8, 1 << 20)
    (reader,) = workload_commands(data, tmp_path, "own-order", 1)
    run_cached(
        data, tmp_path, [python("pass"), ["sh", "-c", 'sleep 1; "$@"', "-", *reader]], "5M", "0"
    )

    assert analysed(tmp_path / "cached").bytes_from_source == 8 << 20


def test_a_trace_without_the_agents_count_gives_a_least_amount(tmp_path):
    trace = shutil.copytree(HERE / "tracing/format/version-1-cached", tmp_path / "trace")

    assert "At least" in milkweed("report", trace).stdout
    assert not analysed(trace).bytes_from_source_is_complete


@pytest.mark.parametrize(
    "read", ["open(path, 'rb').read()", "os.sendfile(null, os.open(path, 0), 0, 1 << 30)"]
)
@pytest.mark.parametrize("first", ["read()", "os.pread(os.open(path, 0), 4 << 20, 20 << 20)"])
def test_one_call_that_the_cache_serves_only_in_part_counts_exactly(tmp_path, read, first):
    """The first 4 MiB are kept at the open. The first read decides which other 4 MiB are."""
    data = make_dataset(tmp_path / "data", 1, 24 << 20)
    code = f"""
        import os, sys
        path, null = sys.argv[1], os.open('/dev/null', os.O_WRONLY)
        def read(): {read}
        {first}; read()
    """
    expected = (24 + 16 if first == "read()" else 24) << 20
    (counters,) = run_cached(data, tmp_path, [python(code, *data.glob("*/*"))], "9M", "0")

    assert analysed(tmp_path / "cached").bytes_from_source == expected
    assert counters["bytes_from_source"] == expected


@pytest.mark.parametrize(
    "read",
    [
        "[mmap.mmap(file, 0, prot=mmap.PROT_READ) for _ in range(3)]",
        "libc.fread(ctypes.create_string_buffer(1 << 24), 1, 1 << 24, stream(file))",
    ],
)
def test_what_a_whole_copy_serves_to_a_streamed_descriptor_counts_once(tmp_path, read):
    size = 257 << 20
    with tarfile.open(tmp_path / "a.tar", "w") as archive, open("/dev/zero", "rb") as zeros:
        (member := tarfile.TarInfo("huge")).size = size
        archive.addfile(member, zeros)
    code = f"""
        import ctypes, mmap, os, sys
        libc, file = ctypes.CDLL(None), os.open(sys.argv[1], os.O_RDONLY)
        libc.fdopen.restype = ctypes.c_void_p
        def stream(file): return ctypes.c_void_p(libc.fdopen(file, b"r"))
        {read}
    """
    dataset, command = f"{tmp_path}/data={tmp_path}/a.tar", python(code, tmp_path / "data/huge")
    (counters,) = run_cached(dataset, tmp_path, [command], "1G", "0")

    job = analysed(tmp_path / "cached")
    assert job.traffic.bytes and job.bytes_from_source == counters["bytes_from_source"] >= size


def test_a_run_that_got_no_agent_lacks_no_count(tmp_path):
    names = [tmp_path / f"{number:0200}" for number in range(330)]  # too many for the session
    for name in names:
        name.write_bytes(b"12345")
    options = ["--cache", f"{tmp_path}/cache:1M", "--trace", tmp_path / "trace"]

    done = milkweed("run", *options, *names, "--", "cat", names[0])

    job = analysed(tmp_path / "trace")
    assert "too many datasets" in done.stderr
    assert (job.bytes_from_source, job.bytes_from_source_is_complete) == (5, True)
