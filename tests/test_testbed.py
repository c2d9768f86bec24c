"""The tests' own tools must not let a test pass on an error."""

import pytest
from testbed import Cluster, PuppetError, opens_in, patching_the_agent, reads_in


def test_a_puppet_raises_an_error_unless_it_is_asked_for(cluster, shards):
    puppet = cluster.puppet(shards)
    with pytest.raises(PuppetError, match="FileNotFoundError"):
        puppet("read('missing')")
    assert puppet.errno("read('missing')") == "ENOENT"
    with pytest.raises(AssertionError, match="raised no OSError"):
        puppet.errno("'ENOENT'")


def test_an_open_counts_as_one_read_only_if_it_reads(shards):
    path = next(shards.rglob("*.bin"))
    with opens_in(shards) as opens, reads_in(shards) as reads:
        for calls in (0, 3, 0, 1):
            with path.open("rb", buffering=0) as file:
                for _ in range(calls):
                    file.read(1)
    assert (opens.total(), reads.total()) == (4, 2)


@pytest.mark.parametrize(
    "assignment", ["node.GONE = 1", "node.Node._gone = None", "node.log, node.GONE = node.log, 1"]
)
def test_a_patch_of_a_name_that_is_gone_fails_the_test(tmp_path, shards, assignment):
    cluster = Cluster(tmp_path)
    env = patching_the_agent(cluster, f"from milkweed.agent import node; {assignment}")
    cluster.puppet(shards, env=env)("await_cache()")
    with pytest.raises(AssertionError, match="has no attribute"):
        cluster.close()
