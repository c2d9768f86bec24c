"""Lost peers and agents cost speed only. `epoch` fails on any wrong byte."""

import os
import re
import signal

import pytest
from testbed import (
    KIB,
    MIB,
    close_all,
    finish_all,
    make_dataset,
    pad_to_bulk,
    patching_the_agent,
    pause,
    reads_in,
    wait_until,
    workload,
)


def first_of(cluster, nodes):
    logs = [(cluster.folder / f"log-{node}").read_text() for node in range(nodes)]
    return next(node for node, log in enumerate(logs) if re.search(r"node (\w+) of job \1", log))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_losing_the_first_node_costs_only_its_share(cluster, shards, fault):
    puppets = cluster.puppets(shards, 3, "12M")
    for node, puppet in enumerate(puppets):
        puppet(f"epoch(slice({node}, None, 3))")
    puppets.pop(first_of(cluster, 3)).process.signal_all(fault)
    with reads_in(shards) as reads:
        assert [puppet("epoch() + epoch()") for puppet in puppets] == [48, 48]
        close_all(puppets)
    assert reads.total() == 8


def test_the_first_node_dies_while_the_others_come(cluster, shards):
    first = cluster.puppet(shards, 0, 4)
    wait_until(lambda: list(cluster.folder.glob("pool/*/*/contact.")), "its contact")
    with reads_in(shards) as reads:
        others = [cluster.puppet(shards, node, 4, "12M") for node in (1, 2)]
        first.process.signal_all()
        assert [puppet("await_cache() or epoch()") for puppet in others] == [24, 24]
    assert reads.total() == 24


def test_a_node_that_never_comes(cluster, shards):
    with reads_in(shards) as reads:
        command, options = workload(shards, "--epochs", 2), ["--join-timeout", 600]
        nodes = [cluster.node(shards, command, node, 3, "24M", options) for node in (0, 1)]
        finish_all(nodes)
    assert reads.total() == 24
    assert sum("only 2 of the 3 nodes that were expected have" in n.stderr for n in nodes) == 1


def test_a_latecomer_joins_and_is_never_stale(cluster, shards):
    for name in ("note", "memo"):
        (shards / name).write_text("old")
    first = cluster.puppet(shards, 0, 2, options=["--join-timeout", 0])
    assert first("epoch(), read('note'), read('memo')") == [24, "old", "old"]
    first("Path(D, 'memo').write_text('new')")
    with reads_in(shards / "class-000") as reads:
        late = cluster.puppet(shards, 1, 2)
        assert late("epoch(), read('note'), read('memo')") == [24, "old", "new"]
        first("Path(D, 'note').write_text('new')")
        assert late("epoch(), read('note')") == [24, "new"]
        late("Path(D, 'note').write_text('newer')")
        assert first("epoch(), read('note')") == [24, "newer"]
    assert not reads


def test_a_killed_agent_is_restarted_with_all_that_it_held(cluster, shards):
    (shards / "note").write_text("old")
    puppets = cluster.puppets(shards, 2, "13M")
    assert [puppet("epoch(), read('note')") for puppet in puppets] == [[24, "old"]] * 2
    puppets[1]("Path(D, 'note').write_text('new')")
    os.kill(puppets[0].process.agent(), signal.SIGKILL)
    wait_until(lambda: (cluster.folder / "log-0").read_text().count("serving") == 2, "the restart")
    with reads_in(shards / "class-000") as reads:
        assert [puppet("epoch(), read('note')") for puppet in puppets] == [[24, "new"]] * 2
        close_all(puppets)
    assert not reads
    assert puppets[0].process.stderr.count("the agent died") == 1


def test_a_hung_agent_is_replaced(cluster, shards):
    [puppet] = cluster.puppets(shards, 1)
    pause(hung := puppet.process.agent())
    assert puppet("epoch()") == 24
    wait_until(lambda: puppet.process.agent() not in (hung, None), "a new agent")
    wait_until(lambda: (cluster.folder / "log-0").read_text().count("serving") == 2, "the restart")
    puppet("epoch() + epoch()")
    puppet.close().finish()
    assert cluster.stats()["reads_from_node"] == 24


def test_a_sendfile_that_outlasts_the_agent_counts_every_byte(cluster):
    data = make_dataset(cluster.folder / "huge", 1, 24 * MIB)
    puppet = cluster.puppet(data, 0, 1, "9M", options=["--memory", "0"])
    puppet("await_cache()")
    puppet("fd = os.open(next(Path(D).rglob('*.bin')), 0); null = os.open('/dev/null', 1)")
    pause(puppet.process.agent())
    assert puppet("os.sendfile(null, fd, 0, 1 << 30)") == 24 * MIB
    counters = puppet("counters()")
    assert counters["bypassed_fault"] and counters["bytes_read"] == 24 * MIB


def test_an_agent_that_never_starts_does_not_hold_up_a_failed_job(cluster, shards):
    environment = patching_the_agent(cluster, "time.sleep(600)")
    assert cluster.node(shards, ["false"], env=environment).popen.wait(60) == 1


def test_only_the_silent_peer_is_lost_when_two_reads_wait_for_it(cluster):
    data = make_dataset(cluster.folder / "data", 40, 4 * KIB)
    holder, _, reader = [
        cluster.puppet(data, n, 3, size) for n, size in enumerate(["1G", "1G", "0"])
    ]
    holder("await_cache() or epoch()")
    reader("""
        from concurrent.futures import ThreadPoolExecutor
        paths, threads = sorted(Path(D).rglob("*.bin")), ThreadPoolExecutor(40)
        len(list(threads.map(Path.read_bytes, paths * 30)))  # leaves several idle connections
    """)
    pause(*holder.process.pids())
    reader("first = threads.submit(paths[1].read_bytes); time.sleep(2); paths[2].read_bytes()")
    assert reader("len(first.result()), epoch()") == [4 * KIB, 40]
    assert (cluster.folder / "log-2").read_text().count("lost node") == 1


def test_a_peer_that_refused_a_message_once_is_taken_back(cluster, shards):
    refuse_once = """
    from milkweed.pool import Placer
    hear, refusals = Placer.hear, [OSError(24, "Too many open files")]
    def refuse(*arguments):
        if refusals:
            raise refusals.pop()
        hear(*arguments)
    Placer.hear = refuse
    """
    refuser = cluster.puppet(shards, 0, 2, env=patching_the_agent(cluster, refuse_once))
    reader = cluster.puppet(shards, 1, 2)
    assert reader("await_cache() or epoch()") == 24
    wait_until(lambda: "is back" in (cluster.folder / "log-1").read_text(), "the return")
    assert "it has refused a message" in (cluster.folder / "log-1").read_text()
    with reads_in(shards) as reads:
        assert refuser("epoch()") == 24
    assert reads.total() < 24


def test_a_change_that_is_slow_to_pass_on_is_waited_for(cluster):
    dawdle = """
    from milkweed.coherence import Coherence
    announce = Coherence.announce
    Coherence.announce = lambda self, doubts: time.sleep(4 * bool(doubts)) or announce(self, doubts)
    """
    (pad_to_bulk(data := cluster.folder / "data") / "note").write_text("old")
    puppets = cluster.puppets(data, 2, env=patching_the_agent(cluster, dawdle))
    wait_until(lambda: puppets[1]("use_in_bulk(); is_believed('note')"), "trust")
    puppets[0]("Path(D, 'note').write_text('new')")
    assert puppets[1]("read('note')") == "new"
    assert puppets[1](f"is_believed({next(data.glob('*.bin')).name!r})")
    close_all(puppets)


def test_a_paused_node_rejoins(cluster, shards):
    paused, reader = cluster.puppets(shards, 2, "12M")
    paused("epoch(slice(0, 12))"), reader("epoch(slice(12, 24))")
    pause(*paused.process.pids())
    assert reader("epoch()") == 24
    paused.process.signal_all(signal.SIGCONT)
    wait_until(lambda: "is back" in (cluster.folder / "log-1").read_text(), "the return")
    reader("epoch()")
    with reads_in(shards) as reads:
        assert reader("epoch()") == 24
    assert not reads


def test_a_slow_source_is_waited_for(cluster, shards):
    dawdle = """
    from milkweed.sources.directory.source import DirectorySource
    read = DirectorySource.read
    DirectorySource.read = lambda *arguments: time.sleep(6) or read(*arguments)
    """
    holder = cluster.puppet(shards, 0, 2, env=patching_the_agent(cluster, dawdle))
    reader = cluster.puppet(shards, 1, 2, "0")
    assert reader("epoch(slice(1))") == 1
    close_all([holder, reader])
    assert (cluster.stats(1)["bytes_from_peers"], cluster.stats(1)["bypassed_fault"]) == (MIB, 0)


def test_nodes_whose_dataset_paths_are_different_files_do_not_share(cluster, unshared):
    for name in ("data", "other"):
        (cluster.folder / name).mkdir()
        (cluster.folder / name / "note").write_text(name * 2)
    data = cluster.folder / "data"
    bind = ["sh", "-c", f'mount --bind {cluster.folder}/other {data} && exec "$@"', "-"]
    here = cluster.puppet(data, 0, 2, before=unshared)
    there = cluster.puppet(data, 1, 2, before=[*unshared, *bind])
    assert [here("read('note')"), there("read('note')")] == ["datadata", "otherother"]
    assert (
        here(f"""
        import subprocess
        subprocess.check_output({[*map(str, unshared), *bind, "cat", f"{data}/note"]}, text=True)
    """)
        == "otherother"
    )
