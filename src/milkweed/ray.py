"""milkweed on a Ray cluster that is already running.

cache = milkweed.ray.Cache("/lustre/imagenet")
ray.init(address="auto", runtime_env=cache.runtime_env)
with cache:
    tuner.fit()
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

from milkweed.base.console import say
from milkweed.config import OPTIONS, Flags, Given
from milkweed.errors import MilkweedError, UsageError, missing_extra
from milkweed.run.ray_node import RayNode, worker_variables

try:
    import ray
except ModuleNotFoundError as error:
    if error.name != "ray":
        raise
    raise ModuleNotFoundError(missing_extra("milkweed.ray", "ray"), name="ray") from None
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from milkweed.config import made_absolute, split_dataset
from milkweed.run.ray_relay import FenceRelay

__all__ = ["Cache"]

_OPTIONS = [name for name in OPTIONS if name not in ("pool", "nodes", "trace", "dry_run")]
_Value = str | float | bool | os.PathLike[str]


class Cache:
    """Runs an agent on each of the cluster's nodes, for as long as a `with` block lasts.

    The options are those of `milkweed run`, as in `cache=["/nvme:1T"]` or `strict=True`. Tasks and
    actors read through the cache if they have `runtime_env`, and start inside the block.
    """

    def __init__(
        self, *datasets: str | os.PathLike[str], **options: _Value | Sequence[_Value]
    ) -> None:
        self._datasets = [made_absolute(os.fspath(dataset)) for dataset in datasets]
        self._has_virtual_datasets = any(split_dataset(word)[1] for word in self._datasets)
        self._flags = _as_flags(options)
        self._name = f"ray-{os.urandom(8).hex()}"
        self._nodes: dict[str, Any] = {}
        self._relay: FenceRelay | None = None
        self._used = False
        self.runtime_env: dict[str, Any] = {
            "env_vars": worker_variables(self._name, self._has_virtual_datasets)
        }

    def __enter__(self) -> Self:
        if self._used:
            raise UsageError("a Cache serves one `with` block: make another")
        if not ray.is_initialized():
            raise UsageError("call ray.init() before entering the Cache")
        self._used = True
        self._nodes = {node["NodeID"]: _actor_on(node) for node in ray.nodes() if node["Alive"]}
        try:
            self._start()
        except BaseException:
            self.__exit__(BaseException)
            raise
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        endings = [node.finish.remote(kind is None) for node in self._nodes.values()]
        for ending in endings:
            with suppress(RayError):
                for line in ray.get(ending):
                    say(line)
        if self._relay:
            self._relay.stop()
        for node in self._nodes.values():
            ray.kill(node)

    def _start(self) -> None:
        nodes, variables = list(self._nodes), self.runtime_env["env_vars"]
        has_peers = len(nodes) > 1
        self._call(nodes, "prepare", self._flags, self._datasets, self._name, len(nodes), variables)
        invitation: dict[str, bytes] = {}
        while nodes and not invitation:
            invitation = next(iter(self._call([nodes.pop(0)], "start", {})), {})
        self._call(nodes, "start", invitation)
        if has_peers:
            self._relay = FenceRelay(self._nodes)
        self._call(list(self._nodes), "wait_if_strict")

    def _call(self, nodes: Sequence[str], method: str, *arguments: object) -> list[Any]:
        """The answers of those nodes that give one. The others run uncached."""
        calls = {
            node: getattr(self._nodes[node], method).remote(*arguments)
            for node in nodes
            if node in self._nodes
        }
        answers = []
        for node, call in calls.items():
            try:
                answers.append(ray.get(call))
            except RayError as error:
                if isinstance(error, RayTaskError) and isinstance(error.cause, MilkweedError):
                    raise error.cause from None
                if self._has_virtual_datasets or Given(self._flags).get("strict"):
                    raise
                say(f"Ray node {node[:8]} runs uncached: {str(error).splitlines()[-1]}")
                ray.kill(self._nodes.pop(node))
        return answers


def _actor_on(node: dict[str, Any]) -> Any:
    actor: Any = ray.remote(RayNode)
    return actor.options(
        num_cpus=0,
        max_concurrency=2,  # it takes the other nodes' fences while it lingers
        scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
        runtime_env={"env_vars": {"MILKWEED_SESSION": ""}},
    ).remote()


def _as_flags(options: dict[str, Any]) -> Flags:
    flags = {}
    for name, value in options.items():
        if name not in _OPTIONS:
            raise UsageError(f"unknown option {name!r}: the options are {', '.join(_OPTIONS)}")
        is_list = isinstance(value, list | tuple)
        if is_list and not OPTIONS[name].repeats:
            raise UsageError(f"{name} takes a single value")
        if value is not None:
            flags[name] = [str(item) for item in value] if is_list else [str(value)]
    return flags
