"""Random reads, writes, renames, mounts, working directories and faults, on three nodes.

What a node sees through milkweed must be exactly what a process without it sees there: bytes, errors,
inodes, times and order. Changes are made to a plain twin too, and must end alike. Some are made from
outside the job, which then waits for a flag or a lock; and some by programs that have no shim.

    MODEL_STEPS=1000000 pytest -n 4 -rP tests/coherence/test_three_nodes.py
"""

import os
import random
import shutil
import signal
from collections import Counter
from contextlib import suppress

import pytest
from coherence.trees import CHANGES, LOOKS, NAMES, plant
from testbed import close_all, copies_in, pause, wait_until

STEPS = int(os.environ.get("MODEL_STEPS", 6000))
FIRST_SEED = int(os.environ.get("MODEL_SEED", 0))
STEPS_A_JOB = min(STEPS, 10_000)
STEPS_A_TREE = 125  # doubts pile up in a tree, until nothing in it is believed
RELATIVE = [
    "a",
    "b",
    "c",
    "e",
    "new",
    "e/c",
    "d/b",
    ".",
    "../a",
    "../b",
    "../d/b",
    "../data/a",
    "../new",
]
PLACES = [
    "data",
    "data/d",
    "data/d/e",
    "data/f",
    "data/empty",
    "data/a",
    "out/dir",
    "out/blob",
    "alias",
]
THROUGH_THE_ALIAS = ["alias/a", "alias/b", "alias/d/b", "alias/e/c", "alias/new"]
KINDS = {"look": 85, "change": 7, "change two": 3, "chdir": 3, "mount": 1.4, "unmount": 0.6}
KINDS |= {"outside": 0.8, "unseen": 0.8}
SCRIPTS = [
    'echo unseen > "$1"',
    'echo unseen >> "$1"',
    'rm "$1"',
    'mv -T "$1" "$2"',
    'chmod 750 "$1"',
]


def random_call(dice):
    [kind] = dice.choices(list(KINDS), KINDS.values())
    spelling = dice.choice(["absolute", "absolute", "cwd", "descriptor"])

    def name():
        return dice.choice(NAMES + THROUGH_THE_ALIAS if spelling == "absolute" else RELATIVE)

    if kind == "look":
        return True, dice.choice(["read", "read", *LOOKS]), spelling, name()
    if kind == "change":
        return False, dice.choice(CHANGES), spelling, name()
    if kind == "change two":
        return False, dice.choice(["rename", "rename", "link", "symlink"]), spelling, name(), name()
    if kind == "unseen":
        return False, kind, dice.choice(SCRIPTS), dice.choice(NAMES), dice.choice(NAMES)
    if kind == "outside":
        change, names = dice.choice([*CHANGES, "rename"]), dice.sample(NAMES, 2)
        return (
            False,
            kind,
            dice.choice(["flag", "lock"]),
            change,
            *names[: 1 + (change == "rename")],
        )
    return False, kind, "absolute", *dice.sample(PLACES, 1 + (kind == "mount"))


class Faults:
    """Each method does one thing to one node."""

    def __init__(self, cluster, puppets, dice):
        self._cluster, self._puppets, self._dice = cluster, puppets, dice

    def kill_agent(self, node):
        os.kill(wait_until(self._puppets[node].process.agent, "the agent"), signal.SIGKILL)

    def delete_copies(self, node):
        shutil.rmtree(self._cluster.cache(node), ignore_errors=True)

    def damage_copies(self, node):
        for path in copies_in(self._cluster.cache(node)):
            with suppress(OSError):
                path.chmod(0o600)
                path.write_bytes(b"?" * self._dice.choice([0, path.stat().st_size]))

    def wipe_session(self, node):
        puppet = self._puppets[node]
        shutil.rmtree(puppet("os.environ['MILKWEED_SESSION']"), ignore_errors=True)

    def delete_pool_directory(self, _):
        shutil.rmtree(self._cluster.folder / "pool", ignore_errors=True)


def fault_times(dice, seed):
    """One job in four also has a node stop answering, which costs seconds and that node's cache."""
    names = [name for name in vars(Faults) if not name.startswith("_")]
    last_quarter = range(3 * STEPS_A_JOB // 4, STEPS_A_JOB)
    faults = {
        dice.choice(last_quarter if "pool" in name else range(STEPS_A_JOB)): name for name in names
    }
    return faults | ({dice.choice(last_quarter): "pause"} if seed % 4 == 0 else {})


def what_led_to(history):
    changes = [each for each in history[-STEPS_A_TREE:-1] if each[2] not in LOOKS]
    return "\n".join(map(str, [*changes, history[-1]]))


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + STEPS // STEPS_A_JOB))
def test_no_difference_from_a_plain_directory(cluster, unshared, seed):
    dice, trees = random.Random(seed), []
    for index in range(STEPS_A_JOB // STEPS_A_TREE):
        # Deep enough that no chain of ".." leads from a tree to its twin.
        pair = [cluster.folder / f"{index}{side}/a/b/c" for side in "ab"]
        trees.append([plant(root) for root in pair])
        for root in pair:
            (root / "alias").mkdir()
    first, *others = (f"{root}/data" for root, _ in trees)
    # The last node's job has mounts apart from its agent's, and the second has little room.
    puppets = [
        cluster.puppet(
            first, node, 3, size, others, unshared, inside=["unshare", "-m"] * (node == 2)
        )
        for node, size in enumerate(["1G", "400K", "1G"])
    ]
    for puppet in puppets:
        puppet("await_lease(); from coherence.model_node import *; plain = Plain()")
        # With so many trees in use side by side, all of them are bulk.
        puppet(f"[read(f'{{root}}/data/a') for root, _ in {trees!r}]")
        # Now, before a change can make that name lead elsewhere for one side only.
        puppet(f"[step(plain, *pair, False, 'chdir', 'cwd', '.') for pair in {trees!r}]")
    faults, times, paused, wake_at = (
        Faults(cluster, puppets, dice),
        fault_times(dice, seed),
        None,
        0,
    )
    history, done = [], Counter()
    for number in range(STEPS_A_JOB):
        if paused is not None and number >= wake_at:
            puppets[paused].process.signal_all(signal.SIGCONT)
            paused = None
        node = dice.choice([node for node in range(3) if node != paused])
        if fault := times.get(number):
            history.append((number, node, fault))
            if fault == "pause":
                pause(*puppets[paused := node].process.pids())
                node, wake_at = (node + 1) % 3, number + 60
            else:
                getattr(faults, fault)(node)
        call = (*trees[number // STEPS_A_TREE], *random_call(dice))
        history.append((number, node, *call[3:]))
        got, expected = puppets[node](f"step(plain, *{call!r})")
        assert got == expected, what_led_to(history)
        if call[3] == "outside":  # any node may be the one that waits for the writer
            waiter = dice.choice([node for node in range(3) if node != paused])
            puppets[waiter](f"synchronise({call[0]!r}, *{got[1]!r})")
        done[call[3]] += not isinstance(got, str)
    for puppet in puppets:
        puppet.process.signal_all(signal.SIGCONT)
    close_all(puppets)
    served = sum(
        cluster.stats(node)[f"reads_from_{by}"] for node in range(3) for by in ("node", "peers")
    )
    believed = sum(cluster.stats(node)["stats_from_catalog"] for node in range(3))
    print(f"\n{STEPS_A_JOB} steps: {served} reads cached, {believed} stats believed, {dict(done)}")
    assert believed and min(done["outside"], done["unseen"]) > 5
    assert (
        served > done["read"] / 10 and min(done[name] for name in ("mount", "rename", "chdir")) > 5
    )
