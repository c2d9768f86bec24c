"""A bucket, as a program under `milkweed run` sees it."""

import os
import random
import re
import signal
import subprocess
import zlib
from pathlib import Path

import pytest
from sources.objects.proxy import Answer, Cut
from testbed import (
    KIB,
    MIB,
    close_all,
    finish_all,
    make_dataset,
    patching_the_agent,
    python,
    wait_until,
    workload,
)

from milkweed.run.command import WATCHED

ODD_KEYS = [
    "a b/c d",
    "1+1",
    "100%",
    "%41%2F",
    "#1?x=y&z",
    "café/日本語",
    "*[~]{^}|<>`'\"",
    " x ",
]


def content(size, seed=0):
    return random.Random(seed).randbytes(size)


def crc_of(name):
    return f"zlib.crc32(Path(D, {name!r}).read_bytes())"


# SeaweedFS stores a backslash as a slash.
@pytest.mark.parametrize(
    "keys", [ODD_KEYS, pytest.param(["a\\b"], marks=pytest.mark.simple_server)]
)
def test_odd_keys_read_as_files(bucket, reader, keys):
    bucket.put({key: key.encode() for key in keys} | {"empty": b""})
    puppet = reader()
    found = puppet(
        "{str(p.relative_to(D)): p.read_text() for p in Path(D).rglob('*') if p.is_file()}"
    )
    assert found == {key: key for key in keys} | {"empty": ""}
    close_all([puppet])


def test_shell_tools_work_in_it(bucket, cluster):
    bucket.put({"a/one.txt": b"1\n", "a/b/two.txt": b"22\n", "hollow/": b""})
    script = """cd "$1"; ls -A; find . -type f -size -2 | sort; cd a/b; cat ../*.txt two.txt
        realpath ../one.txt; ls -l two.txt | cut -d' ' -f1,5; test ! -e missing; du -sb two.txt"""
    node = cluster.node(bucket.word, ["bash", "-ec", script, "-", bucket.path])
    assert node.finish().splitlines() == [
        *("a", "hollow", "./a/b/two.txt", "./a/one.txt", "1", "22"),
        *(f"{bucket.path}/a/one.txt", "-r--r--r-- 3", "3\ttwo.txt"),
    ]
    assert not bucket.path.parent.exists()


def test_nothing_can_be_written(bucket, reader):
    bucket.put({"a/file": b"x"})
    puppet = reader()
    puppet("os.chdir(D)")
    changes = ["open('a/file', 'w')", "open('new', 'w')", "os.mkdir('b')", "os.unlink('a/file')"]
    changes += ["os.rename('a', 'b')", "os.chmod('a/file', 0)", "os.symlink('a', 'link')"]
    assert {change: puppet.errno(change) for change in changes} == dict.fromkeys(changes, "EROFS")
    assert puppet.errno("read('a/missing')") == "ENOENT"
    assert puppet("read('a/file')") == "x"
    close_all([puppet])


def test_four_nodes_and_three_epochs_download_each_object_once(bucket, proxy, cluster, small_files):
    make_dataset(small_files / "shards", 6, 2 * MIB)
    bucket.upload(small_files)
    command = workload(bucket.path, "--epochs", 3, "--nodes", 4, "--barriers", cluster.folder)
    # No node has room for half of the dataset.
    finish_all([cluster.node(bucket.word, [*command, "--rank", n], n, 4, "9M") for n in range(4)])
    assert len(proxy.downloads()) == 606
    listings = [r.target for r in proxy.requests if "max-keys=1000" in r.target]
    assert len(listings) == len(set(listings)) > 0
    assert not bucket.path.parent.exists()


def test_nodes_that_show_a_bucket_at_different_places_share_it(bucket, proxy, cluster, small_files):
    bucket.upload(small_files)
    for node in range(2):
        place = cluster.folder / f"place-{node}"
        puppet = cluster.puppet(f"{place}={bucket.url}", node, 2)
        assert puppet(f"D = {str(place)!r}; await_cache(); epoch()") == 600
    assert len(proxy.downloads()) == 600


def test_an_object_that_fits_neither_tier_nor_window_comes_from_its_holder(bucket, proxy, reader):
    objects = bucket.put({"large": content(17 * MIB)})
    holder, other = reader(0, 2), reader(1, 2, "0")
    assert holder(crc_of("large")) == zlib.crc32(objects["large"])
    downloads = len(proxy.downloads())
    assert other(crc_of("large")) == zlib.crc32(objects["large"])
    assert len(proxy.downloads()) == downloads


def test_a_large_object_comes_in_parallel_ranges(bucket, proxy, reader):
    objects = bucket.put({"large": content(17 * MIB + 1)})
    proxy.delay = 0.1
    puppet = reader()
    assert puppet(crc_of("large")) == zlib.crc32(objects["large"])
    assert len({request.header("range") for request in proxy.downloads()}) == 5
    assert all(request.header("if-match") for request in proxy.downloads())
    assert proxy.most_at_once == 5
    close_all([puppet])


def test_an_object_larger_than_the_cache_can_be_read(bucket, reader):
    huge = bucket.put({"huge": content(41 * MIB + 5)})["huge"]
    puppet = reader(size="10M")
    assert puppet(crc_of("huge")) == zlib.crc32(huge)
    piece = puppet(f"os.pread(os.open(D + '/huge', 0), 64, {8 * MIB - 32}).hex()")
    assert piece == huge[8 * MIB - 32 :][:64].hex()
    close_all([puppet])


def test_throttling_resets_and_a_gateways_404_cost_only_time(bucket, proxy, reader):
    objects = bucket.put({"small/a": content(KIB), "large/b": content(3 * MIB)})
    puppet = reader()
    for name, cut in (("small/a", Cut(900)), ("large/b", Cut(MIB))):
        faults = [Answer.error(503, "SlowDown"), cut, Answer(404, b"<html>"), Cut()]
        proxy.fault = lambda r, left=faults: left.pop(0) if left and r.is_download else None
        assert puppet(crc_of(name)) == zlib.crc32(objects[name])
        assert not faults
    close_all([puppet])


def test_an_outage_gives_eio_and_the_next_read_tries_again(bucket, proxy, cluster, reader):
    bucket.put({"file": b"content"})
    puppet = reader(env={"AWS_MAX_ATTEMPTS": "2"})
    assert puppet("os.listdir(D)") == ["file"]
    proxy.fault = lambda r: None if r.is_listing else Answer.error(500, "InternalError")
    assert puppet.errno("read('file')") == "EIO"
    proxy.fault = lambda _: None
    assert puppet("read('file')") == "content"
    close_all([puppet])
    assert "InternalError" in (cluster.folder / "log-0").read_text()


def test_replaced_and_deleted_objects_are_old_or_stale(bucket, reader):
    bucket.put({"a/read": b"old", "b/replaced": b"old", "c/deleted": b"old"})
    puppet = reader()
    assert puppet("read('a/read')") == "old"
    bucket.put({"a/read": b"new", "b/replaced": b"new"})
    bucket.delete("c/deleted")
    assert puppet("read('a/read')") == "old"
    assert puppet.errno("read('b/replaced')") == puppet.errno("read('c/deleted')") == "ESTALE"
    close_all([puppet])


def test_an_object_replaced_in_mid_read_is_never_half_new(bucket, reader):
    bucket.put({"huge": b"o" * 100 * MIB})
    puppet = reader(size="10M")
    assert puppet("file = open(D + '/huge', 'rb', 0); file.read(2).decode()") == "oo"
    bucket.put({"huge": b"n" * 100 * MIB})
    assert puppet.errno("file.seek(-2, 2); file.read(2).decode()") == "ESTALE"
    close_all([puppet])


def test_a_server_that_ignores_if_match_is_caught(bucket, proxy, reader):
    bucket.put({"file": b"old"})
    headers = 'ETag: "other"\r\nLast-Modified: Mon, 01 Jan 2024 00:00:00 GMT\r\n'
    puppet = reader()
    proxy.fault = lambda r: None if r.is_listing else Answer(200, b"new", headers)
    assert puppet.errno("read('file')") == "ESTALE"
    close_all([puppet])


def test_a_dead_agent_is_restarted(bucket, reader):
    bucket.put({"a/1": b"1", "b/2": b"2"})
    puppet = reader()
    assert puppet("read('a/1')") == "1"
    os.kill(puppet.process.agent(), signal.SIGKILL)
    assert [puppet("read('b/2')"), puppet("read('a/1')")] == ["2", "1"]
    close_all([puppet])


def test_staged_copies_last_until_their_object_changes(bucket, proxy, cluster, reader):
    bucket.put({"same": b"same", "other": b"old"})
    cluster.milkweed("stage", *cluster.options(), bucket.word).finish()
    assert len(proxy.downloads()) == 2
    assert not bucket.path.exists()
    bucket.put({"other": b"new"})
    puppet = reader()
    assert puppet("read('same'), read('other')") == ["same", "new"]
    close_all([puppet])
    assert [request.target.split("/")[-1] for request in proxy.downloads()[2:]] == ["other"]


@pytest.mark.parametrize("option", [("--exclude", "*.log"), ("--include", "a/kept")])
def test_objects_that_a_filter_leaves_out_are_read_but_not_kept(bucket, proxy, reader, option):
    bucket.put({"a/kept": b"k", "a/out.log": b"o"})
    puppet = reader(options=option)
    checks = len(proxy.downloads())  # that the bucket can be read
    assert puppet("[read('a/kept') + read('a/out.log') for _ in range(3)]") == ["ko"] * 3
    close_all([puppet])
    names = [request.target.split("/")[-1] for request in proxy.downloads()[checks:]]
    assert (names.count("kept"), names.count("out.log")) == (1, 3)


def test_a_trace_records_the_reads(bucket, cluster):
    bucket.put({"a/traced-file": b"x" * 1234})
    trace, command = cluster.folder / "trace", ["cat", bucket.path / "a/traced-file"]
    assert cluster.node(bucket.word, command, options=["--trace", trace]).finish() == "x" * 1234
    assert any(b"traced-file" in path.read_bytes() for path in trace.rglob("calls*"))
    assert cluster.stats()["bytes_from_source"] == 1234


def test_two_buckets_and_a_directory_in_one_job(bucket, cluster, tmp_path):
    bucket.put({"train/x": b"1", "test/x": b"2"})
    (tmp_path / "plain").mkdir()
    (tmp_path / "plain/x").write_text("3")
    words = [f"{tmp_path}/{name}={bucket.url}/{name}/" for name in ("train", "test")]
    files = [tmp_path / name / "x" for name in ("train", "test", "plain")]
    assert cluster.node(tmp_path / "plain", ["cat", *files], options=words).finish() == "123"


def test_the_same_command_works_after_kill_9(bucket, cluster):
    bucket.put({"a/b/file": b"content"})
    command = ["sh", "-c", f"cat {bucket.path}/a/b/file; sleep $PAUSE"]
    killed = cluster.node(bucket.word, command, env={"PAUSE": "100"})
    wait_until(lambda: killed.stdout, "the read")
    wait_until(lambda: killed.signal_all() or not killed.pids(), "its end")
    assert cluster.node(bucket.word, command, env={"PAUSE": "0"}).finish() == "content"
    assert not bucket.path.parent.exists()


def test_a_listing_that_fails_in_the_job_is_eio_and_not_an_empty_directory(bucket, proxy, reader):
    bucket.put({"a/file": b"x"})
    denied = Answer.error(403, "AccessDenied")
    proxy.fault = lambda request: denied if "max-keys=1000" in request.target else None
    puppet = reader()
    assert puppet.errno("os.listdir(D)") == puppet.errno("read('a/file')") == "EIO"
    close_all([puppet])
    assert "AccessDenied" in puppet.process.stderr


def test_no_thread_of_the_check_takes_the_jobs_signals(bucket, reader):
    bucket.put({"file": b"content"})
    puppet = reader()
    assert puppet("read('file')") == "content"
    run, masks = puppet.process.popen.pid, []
    for thread in Path(f"/proc/{run}/task").iterdir():
        if thread.name != str(run):
            masks.append(int(re.search(r"SigBlk:\s*(\w+)", (thread / "status").read_text())[1], 16))
    assert masks and all(mask >> number - 1 & 1 for mask in masks for number in WATCHED)
    close_all([puppet])


def test_a_silent_server_does_not_keep_the_check_from_being_interrupted(bucket, proxy, cluster):
    proxy.delay = 600
    node = cluster.node(bucket.word, ["echo", "started"])
    wait_until(lambda: proxy.requests, "the check")
    node.popen.terminate()
    assert (node.popen.wait(60), len(proxy.requests), node.stdout) == (128 + signal.SIGTERM, 1, "")


def test_many_readers_with_few_descriptors(bucket, cluster):
    bucket.put({str(number): b"x" for number in range(400)})
    code = """
        import concurrent.futures, pathlib, sys
        with concurrent.futures.ThreadPoolExecutor(200) as threads:
            files = pathlib.Path(sys.argv[1]).iterdir()
            print(sum(map(len, threads.map(pathlib.Path.read_bytes, files))))
    """
    few = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "-"]
    assert cluster.node(bucket.word, python(code, bucket.path), before=few).finish() == "400"


def test_a_bucket_is_read_although_nobody_is_at_the_tcp_address(cluster, bucket, shards):
    """Beside a writable directory, for whose sake the node would otherwise wait."""
    bucket.put({"note": b"here"})
    nobody = """
        from milkweed.agent import meetings
        meetings.HOST_SECONDS, meetings.TcpMeeting.attend = 0, lambda _: False
    """
    env = patching_the_agent(cluster, nobody) | {"MILKWEED_SECRET": "secret"}
    options = ["--pool", "tcp://127.0.0.1:1", "--listen", "127.0.0.1", shards]
    node = cluster.node(bucket.word, ["cat", bucket.path / "note"], options=options, env=env)
    assert node.finish(20) == "here" and "cannot meet the other nodes" in node.stderr


def test_a_library_loads_by_a_path_that_was_set_before_the_listing(bucket, cluster):
    build = """
        echo 'int answer(void) { return 42; }' | cc -xc - -shared -fPIC -o libanswer.so
        echo 'int answer(void); int main(void) { return answer(); }' | cc -xc - -L. -lanswer"""
    subprocess.run(["sh", "-ec", build], cwd=cluster.folder, check=True)
    bucket.put({"lib/libanswer.so": (cluster.folder / "libanswer.so").read_bytes()})
    env = {"LD_LIBRARY_PATH": str(bucket.path / "lib")}
    node = cluster.node(bucket.word, [cluster.folder / "a.out"], env=env)
    assert node.popen.wait(60) == 42, node.stderr
