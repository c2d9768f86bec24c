"""DistMonarch's WRKS_ADDRS, the nodes' addresses, and TASK_ID, this node's place among them."""

import os

from milkweed.config.launchers.launch import Launch, digest, host_of, is_number, job_name
from milkweed.errors import UsageError


def worker() -> Launch | None:
    places = os.environ.get("WRKS_ADDRS", "").replace(",", " ").split()
    if not places:
        return None
    index = os.environ.get("TASK_ID", "").strip()
    if not is_number(index) or int(index) >= len(places):
        raise UsageError(
            f"TASK_ID must be this node's place in WRKS_ADDRS, from 0 to {len(places) - 1}, "
            f"but it is {repr(index) if index else 'not set'}"
        )
    hosts = [host_of(place) for place in places]
    job = job_name("distmonarch", digest(places))
    launch = Launch("WRKS_ADDRS", len(set(hosts)), job, int(index), estimated=True)
    has_port = places[0].strip("[]") != hosts[0]
    return launch._replace(address=hosts[int(index)], rendezvous=places[0] if has_port else None)
