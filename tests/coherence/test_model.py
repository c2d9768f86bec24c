"""Random operations, from two nodes through milkweed, give what they give on a plain tree.

Changes are made to a plain twin too, and must end alike. What is then seen through milkweed must be
exactly what this process, which has no shim, sees in the same tree: inodes, times and order included.
"""

import itertools
import os
from pathlib import Path

from coherence import operations
from coherence.trees import CHANGES, LOOKS, NAMES, plant
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test
from testbed import close_all, pad_tree

EXAMPLES = int(os.environ.get("MODEL_EXAMPLES", 25))
TREES_A_JOB = min(EXAMPLES + 10, 70)
names, nodes = st.sampled_from(NAMES), st.integers(0, 1)
spellings = st.sampled_from(["absolute", "cwd", "descriptor"])


def fresh_trees(cluster):
    """One job serves many examples, each with a tree of its own. Every other one is bulk."""
    for job in itertools.count():
        roots = [plant(cluster.folder / f"{job}-{index}" / "tree") for index in range(TREES_A_JOB)]
        bulk = [pad_tree(Path(root, "data")) for root in roots[::2]]
        first, *others = (f"{root}/data" for root in roots)
        puppets = cluster.puppets(first, 2, options=others)
        for puppet in puppets:
            puppet("from coherence import operations")
            puppet(f"for root in {list(map(str, bulk))}: use_padding(root)")
        for root in roots:
            twin = plant(Path(root).with_name("twin"))
            if Path(root, "data") in bulk:
                pad_tree(Path(twin, "data"))
            yield puppets, root, twin
        close_all(puppets)


def test_no_difference_from_a_plain_tree(cluster, monkeypatch):
    monkeypatch.chdir(cluster.folder)
    trees = fresh_trees(cluster)

    class Model(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.puppets, self.root, self.twin = next(trees)
            Model.last_puppets = self.puppets

        def through(self, node, forked, *call):
            function = "in_a_fork" if forked else "attempt"
            return self.puppets[node](f"operations.{function}(*{(self.root, *call)!r})")

        @rule(
            node=nodes,
            forked=st.booleans(),
            look=st.sampled_from(LOOKS),
            spelling=spellings,
            name=names,
        )
        def look(self, node, forked, look, spelling, name):
            call = look, spelling, name
            assert self.through(node, forked, *call) == operations.attempt(self.root, *call)

        @rule(
            node=nodes,
            forked=st.booleans(),
            change=st.sampled_from(CHANGES),
            spelling=spellings,
            name=names,
        )
        def change(self, node, forked, change, spelling, name):
            self.apply(node, forked, change, spelling, name)

        @rule(
            node=nodes,
            change=st.sampled_from(["rename", "link", "symlink"]),
            spelling=spellings,
            name=names,
            to=names,
        )
        def change_two(self, node, change, spelling, name, to):
            self.apply(node, False, change, spelling, name, to)

        def apply(self, node, forked, *call):
            self.look_at_everything(node)
            assert self.through(node, forked, *call) == operations.attempt(self.twin, *call)
            self.look_at_everything(1 - node)

        def look_at_everything(self, node):
            calls = [
                (look, "absolute", name)
                for name in NAMES
                for look in ("read", "link_status", "listing")
            ]
            seen = self.puppets[node](
                f"[operations.attempt({self.root!r}, *call) for call in {calls!r}]"
            )
            for call, result in zip(calls, seen, strict=True):
                assert result == operations.attempt(self.root, *call), call

    run_state_machine_as_test(
        Model, settings=settings(max_examples=EXAMPLES, stateful_step_count=12)
    )
    close_all(Model.last_puppets)
    for node in range(2):
        assert cluster.stats(node)["reads_from_node"] and cluster.stats(node)["stats_from_catalog"]
