"""Random operations, from two nodes through milkweed, give what they give on a plain tree.

Changes are made to a plain twin too, and must end alike. What is then seen through milkweed must be
exactly what this process, which has no shim, sees in the same tree: inodes, times and order included.
"""

import itertools
import os
from pathlib import Path

from coherence import operations
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test
from testbed import close_all

EXAMPLES = int(os.environ.get("MODEL_EXAMPLES", 60))
TREES_A_JOB = 70
FILES = ["data/a", "data/d/b", "data/d/e/c", "data/f/a", "out/blob", "out/dir/a"]
HARD_LINKS = {"data/hard": "data/d/b", "out/hard": "data/f/a"}
LINKS = {
    "data/to-file": "d/b",
    "data/to-dir": "d/e",
    "data/d/up": "..",
    "data/to-blob": "../out/blob",
    "data/to-out": "../out/dir",
    "data/dangling": "new",
    "data/loop": "loop",
    "way-in": "data/d",
}
NAMES = [
    *FILES,
    *HARD_LINKS,
    *LINKS,
    *(
        "data",
        "data/d",
        "data/d/e",
        "data/f",
        "data/empty",
        "data/new",
        "data/d/new",
        "out/dir",
        "out/new",
    ),
    *(
        "data/to-dir/c",
        "data/to-dir/../b",
        "data/to-out/a",
        "data/d/up/a",
        "way-in/b",
        "way-in/e/c",
    ),
    *(
        "data/new/b",
        "data/new/e/c",
        "data/empty/b",
        "data//d/./b",
        "data/a/",
        "data/d/",
        "data/a/b",
    ),
]
LOOKS = ["read", "read_no_link", "status", "link_status", "target", "access", "listing"]
CHANGES = [
    "overwrite",
    "append",
    "create",
    "chmod",
    "chmod_by_descriptor",
    "touch",
    "unlink",
    "mkdir",
    "rmdir",
]

names, nodes = st.sampled_from(NAMES), st.integers(0, 1)
spellings = st.sampled_from(["absolute", "cwd", "descriptor"])


def plant(root):
    for name in FILES:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    (root / "data/empty").mkdir()
    for name, target in HARD_LINKS.items():
        os.link(root / target, root / name)
    for name, target in LINKS.items():
        (root / name).symlink_to(target)
    return str(root)


def fresh_trees(cluster):
    """One job serves many examples, each with a tree of its own."""
    for job in itertools.count():
        roots = [plant(cluster.folder / f"{job}-{index}" / "tree") for index in range(TREES_A_JOB)]
        first, *others = (f"{root}/data" for root in roots)
        puppets = cluster.puppets(first, 2, options=others)
        for puppet in puppets:
            puppet("from coherence import operations")
        for root in roots:
            yield puppets, root, plant(Path(root).with_name("twin"))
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
