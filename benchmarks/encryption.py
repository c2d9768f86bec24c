"""The CPU time that encryption adds to a transfer between two nodes, at both ends together."""

import statistics

import psutil
from rig import new_cluster, publish
from testbed import KIB, MIB, close_all, make_dataset

ROUNDS, EPOCHS, GOAL = 5, 8, 0.5
READ = "sum(len(path.read_bytes()) for path in sorted(Path(D).rglob('*.bin')))"


def cpu_seconds(agents):
    return sum(sum(agent.cpu_times()[:2]) for agent in agents)


def seconds_per_gb(dataset, options):
    """The reader has no room, so that each epoch comes from the holder."""
    with new_cluster() as cluster:
        puppets = [
            cluster.puppet(dataset, node, 2, size, ["--strict", *options])
            for node, size in enumerate(["1G", "4K"])
        ]
        for puppet in puppets:
            puppet("await_cache()")
        agents = [psutil.Process(puppet.process.agent()) for puppet in puppets]
        [size] = {puppet(READ) for puppet in puppets}
        before = cpu_seconds(agents)
        for _ in range(EPOCHS):
            puppets[1](READ)
        spent = cpu_seconds(agents) - before
        close_all(puppets)
        assert cluster.stats(1)["bytes_from_peers"] > 0.95 * (EPOCHS + 1) * size
        return spent / (EPOCHS * size / 1e9)


def main():
    rows = []
    for name, size in [("110 KB", 110 * KIB), ("8 MB", 8 * MIB)]:
        with new_cluster() as cluster:
            dataset = make_dataset(cluster.folder / "data", 256 * MIB // size, size)
            rounds = [
                (seconds_per_gb(dataset, []), seconds_per_gb(dataset, ["--encrypt"]))
                for _ in range(ROUNDS)
            ]
        more = [encrypted - clear for clear, encrypted in rounds]
        rows.append(
            {
                "files": name,
                "in the clear": round(statistics.median(clear for clear, _ in rounds), 2),
                "CPU s/GB more": round(statistics.median(more), 2),
                "range": f"{min(more):.2f} to {max(more):.2f}",
                "goal": GOAL,
            }
        )
    publish("encryption", rows, "files", "CPU s/GB more", "goal")


if __name__ == "__main__":
    main()
