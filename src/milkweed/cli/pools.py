"""The part of `milkweed status` that shows running pools."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from milkweed.base.sizes import format_size
from milkweed.cli.tables import table
from milkweed.pool.inquiry import RunningPool

MOST_ROWS = 32
NODE_FIELDS = ("host", "job", "datasets", "state", "capacity", "used", "counters", "rates")
RATES = {"read": "bytes_read", "from peers": "bytes_from_peers", "from source": "bytes_from_source"}


def as_json(pool: RunningPool) -> dict[str, Any]:
    return {
        "share": next((node.share for node in pool.nodes), None),
        "nodes": [{name: getattr(node, name) for name in NODE_FIELDS} for node in pool.nodes],
        "silent": [address.host for address in pool.silent],
        "capacity": sum(node.capacity for node in pool.nodes),
        "used": sum(node.used for node in pool.nodes),
        "counters": _summed(node.counters for node in pool.nodes),
        "rates": _summed(node.rates for node in pool.nodes),
    }


def as_text(pool: RunningPool) -> list[str]:
    whole, lines = as_json(pool), []
    if nodes := whole["nodes"]:
        datasets = dict.fromkeys(dataset for node in nodes for dataset in node["datasets"])
        name = f"Pool '{whole['share']}'" if whole["share"] else "Pool"
        count = f"{len(nodes):,} {'nodes' if len(nodes) > 1 else 'node'}"
        lines.append(f"{name} of {count}: {', '.join(datasets)}")
        # In a large pool, those that need a look come first.
        shown = sorted(nodes, key=lambda node: node["state"] == "serving")[:MOST_ROWS]
        rows = [[node["host"], node["job"], node["state"], *_figures(node)] for node in shown]
        if len(nodes) > 1:
            rows.append([f"all {len(nodes):,}", "", "", *_figures(whole)])
        lines += table(["node", "job", "state", "fill", *RATES, "source so far"], rows)
    if silent := whole["silent"]:
        hosts = ", ".join(list(dict.fromkeys(silent))[:4]) + (
            ", ..." if len(set(silent)) > 4 else ""
        )
        lines.append(
            f"No answer from {hosts}: stopped or gone, or out of "
            "this machine's reach. Try on a node of the job."
        )
    return lines


def _figures(of: Mapping[str, Any]) -> list[str]:
    return [
        f"{format_size(of['used'])} of {format_size(of['capacity'])}",
        *(f"{format_size(int(of['rates'][name]))}/s" for name in RATES.values()),
        format_size(of["counters"]["bytes_from_source"]),
    ]


def _summed(tables: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    total = Counter[str]()
    for each in tables:
        total.update(each)
    return dict(total)
