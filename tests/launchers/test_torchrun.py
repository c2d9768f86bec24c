import pytest
from launchers.simulated import READER, cached_reader, digests, need
from testbed import reads_in, wait_until

TORCHRUN = ["torchrun", "--nnodes=2", "--nproc-per-node=2", "--no-python"]
RENDEZVOUS = ["--rdzv-backend=c10d", "--rdzv-endpoint=node1:29400"]


@pytest.mark.parametrize("place", ["inside", "around"])
def test_two_nodes_read_each_file_once(nodes, files, read_once, place):
    need(modules=["torch"])
    words = [*TORCHRUN, *RENDEZVOUS, *cached_reader(files)]
    if place == "around":
        words = ["milkweed", "run", files, "--", *TORCHRUN, *RENDEZVOUS, READER, files]
    expected = digests(files, 2)
    with read_once(files):
        for job in [nodes.start(*words, node=node) for node in ("node1", "node2")]:
            assert job.finish().stdout.split() == expected


@pytest.mark.parametrize("place", ["inside", "around"])
def test_an_elastic_job_grows_and_shrinks(nodes, files, tmp_path, place):
    """torchrun restarts all workers whenever a node comes or goes, and each then reads everything."""
    need(modules=["torch"])
    (digest,), end, lose = digests(files, 1), tmp_path / "end", tmp_path / "lose"
    script = f"""
        echo $GROUP_WORLD_SIZE $({READER} {files})
        until [ -e {end} ]; do
            [ -e {lose} ] && [ $GROUP_WORLD_SIZE = 3 ] && exit 1
            sleep 0.1
        done"""
    elastic = ["torchrun", "--nnodes=1:3", "--no-python", "--max-restarts=9", *RENDEZVOUS]
    elastic += ["--rdzv-conf=last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=9"]
    wrapper = ["milkweed", "run", files, "--"]
    words = [*elastic, *wrapper] if place == "inside" else [*wrapper, *elastic]

    def start(node):
        # With its store shared between rounds, torchrun itself hangs when a node comes.
        variables = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        return nodes.start(*words, "sh", "-c", script, node=node, **variables)

    def await_rounds(jobs):
        line = f"{len(jobs)} {digest}\n"
        wait_until(lambda: all(job.stdout.endswith(line) for job in jobs), f"{line!r}")

    with reads_in(files) as opens:
        await_rounds(jobs := [start("node1")])
        await_rounds(jobs := [*jobs, start("node2"), start("node3")])
        jobs.pop().terminate()
        # torchrun leaves it to a worker to notice a lost node, as a failed collective would.
        lose.touch()
        await_rounds(jobs)
        end.touch()
        for job in jobs:
            job.finish()
    print(f"{opens.total()} opens of {len(opens)} files")
    assert opens.total() <= 1.1 * len(opens)
