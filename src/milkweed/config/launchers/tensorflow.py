"""TF_CONFIG, which describes a TensorFlow cluster to each of its tasks."""

import os

from milkweed.config.launchers.launch import Launch, digest, host_of, job_name

READING_ROLES = ("chief", "master", "worker")


def task() -> Launch | None:
    """Returns the launch, without hosts that have only parameter servers or evaluators."""
    if "TF_CONFIG" not in os.environ:
        return None
    import json

    try:
        config = json.loads(os.environ["TF_CONFIG"])
        cluster = {role: _by_index(tasks) for role, tasks in config["cluster"].items()}
        readers = [place for role in READING_ROLES for place in cluster.get(role, {}).values()]
        hosts = {host_of(place) for place in readers}
        own = cluster.get(config["task"]["type"], {}).get(int(config["task"].get("index", 0)), "")
        joins = host_of(own) in hosts
    except (ValueError, LookupError, TypeError, AttributeError):
        return None  # TensorFlow has its own words for this
    return Launch(
        "TF_CONFIG",
        nodes=len(hosts) if joins else 1,
        job=job_name("tensorflow", digest(sorted(readers))),
        rank=readers.index(own) if own in readers else len(readers),
        estimated=True,
        rendezvous=next(iter(readers), None),
    )


def _by_index(tasks: list[str] | dict[str, str]) -> dict[int, str]:
    if isinstance(tasks, dict):
        return {int(index): place for index, place in tasks.items()}
    return dict(enumerate(tasks))
