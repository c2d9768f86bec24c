"""The `with` block. Ray is imported late, since agent hosts load this package without needing it."""

import os
from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Self

from milkweed.config import OPTIONS, Flags, Given, made_absolute, split_dataset
from milkweed.errors import UsageError, missing_extra
from milkweed.ray.markers import worker_variables
from milkweed.ray.node import Plan

if TYPE_CHECKING:
    from milkweed.ray.relay import Relay

# Ray decides which nodes meet, and each has a pool directory of its own, which no other job can see.
_NOT_UNDER_RAY = ("pool", "nodes", "share", "trace", "dry_run")
_OPTIONS = [name for name in OPTIONS if name not in _NOT_UNDER_RAY]
_Value = str | float | bool | os.PathLike[str]


class Cache:
    """Runs an agent on each of the cluster's nodes, for as long as a `with` block lasts.

    The options are those of `milkweed run`, as in `cache=["/nvme:1T"]` or `strict=True`. Tasks and
    actors read through the cache if they have `runtime_env`. Nodes may come and go.
    """

    def __init__(
        self, *datasets: str | os.PathLike[str], **options: _Value | Sequence[_Value]
    ) -> None:
        if not find_spec("ray"):
            raise ModuleNotFoundError(missing_extra("milkweed.ray", "ray"), name="ray")
        self._flags = _as_flags(options)
        given = Given(self._flags).text("dataset")
        words = [os.fspath(each) for each in datasets or (given.words if given else ())]
        self._datasets = [made_absolute(word) for word in words]
        self._name = f"ray-{os.urandom(8).hex()}"
        self._relay: Relay | None = None
        self._variables = worker_variables(self._name, self._datasets)
        self.runtime_env: dict[str, Any] = {"env_vars": dict(self._variables)}

    def __enter__(self) -> Self:
        import ray

        from milkweed.ray.relay import Relay

        if self._relay:
            raise UsageError("a Cache serves one `with` block: make another")
        if not ray.is_initialized():
            raise UsageError("call ray.init() before entering the Cache")
        self._relay = Relay(
            Plan(self._name, self._datasets, self._flags, self._variables),
            is_strict=Given(self._flags).get("strict", False),
            needs_agents=any(split_dataset(word)[1] for word in self._datasets),
        )
        try:
            self._relay.start()
        except BaseException:
            self._relay.stop(succeeded=False)
            raise
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if self._relay:
            self._relay.stop(succeeded=kind is None)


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
