"""The options that `run` has, for any command that shares some of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import click

from milkweed.abi.settings import Settings
from milkweed.base.console import printable, say, show
from milkweed.base.sizes import format_size
from milkweed.config import OPTIONS, Flags, Given, Option, Resolution, resolve
from milkweed.errors import UsageError

Function = TypeVar("Function", bound=Callable[..., Any])


def complete_path(_context: click.Context, _parameter: click.Parameter, begun: str) -> list[Any]:
    from click.shell_completion import CompletionItem

    return [CompletionItem(begun, type="file")]  # the shell then lists them itself


def datasets_argument(metavar: str = "[DATASET]...") -> Callable[[Function], Function]:
    return click.argument("datasets", nargs=-1, metavar=metavar, shell_complete=complete_path)


def options(
    *only: str,
    without: Sequence[str] = (),
    table: Mapping[str, Option] = OPTIONS,
    help: str | None = None,
) -> Callable[[Function], Function]:
    """Adds the named options, or all. They arrive unparsed, as keywords to hand to `settle`."""

    def decorate(function: Function) -> Function:
        for name in reversed([name for name in only or table if name not in without]):
            option = table[name]
            kind: dict[str, Any] = {"metavar": option.metavar, "multiple": option.repeats}
            if option.metavar is None:
                kind = {"is_flag": True, "default": None}
            elif option.metavar.startswith(("DIR", "FILE")):
                kind["shell_complete"] = complete_path
            function = click.option(option.flag, name, help=help or option.help, **kind)(function)
        return function

    return decorate


class WrappingCommand(click.Command):
    """Passes all that follows the first `--` as `command`, out of the parser's sight."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:  # the shell is completing an unfinished line
            return super().parse_args(ctx, args)
        if not {"--", "-h", "--help", "--dry-run"} & set(args) and not self._is_dry_run(None):
            usage = " ".join([ctx.command_path, *self.collect_usage_pieces(ctx)])
            raise UsageError(f"the command to run comes after `--`: {usage}")
        split = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:split])
        ctx.params["command"] = args[split + 1 :]
        if not ctx.params["command"] and not self._is_dry_run(ctx.params.get("dry_run")):
            raise UsageError("there is no command after `--`")
        return rest

    def _is_dry_run(self, flag: bool | None) -> bool:
        if not any(parameter.name == "dry_run" for parameter in self.params):
            return False
        return bool(Given({"dry_run": flag}, {"dry_run": OPTIONS["dry_run"]}).get("dry_run"))

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND [ARG]..."]


def settle(flags: Flags, datasets: Sequence[str], command: Sequence[str] = ()) -> Settings:
    """Returns the settings, and prints any notes. Under --dry-run, it prints the settings and exits."""
    resolution = resolve(flags, datasets, command)
    for note in resolution.notes:
        say(note)
    if resolution.dry_run:
        show(*_table(resolution))
        raise click.exceptions.Exit(0)
    return resolution.settings


def _table(resolution: Resolution) -> list[str]:
    rows = [
        (name.replace("_", "-"), printable(value), resolution.origins[field])
        for field, name, values in _choices(resolution.settings)
        for value in values or ["none"]
    ]
    width = max(len(value) for _, value, _ in rows)
    return [f"{name:<12}  {value:<{width}}  {origin}" for name, value, origin in rows]


def _choices(settings: Settings) -> list[tuple[str, str, list[str]]]:
    choices = [
        ("datasets", "dataset", _datasets_of(settings)),
        ("tiers", "cache", [f"{tier.name}:{format_size(tier.size)}" for tier in settings.tiers]),
        ("memory", "memory", [format_size(settings.memory)]),
    ]
    for field, value in vars(settings).items():
        if field in ("job", *OPTIONS) and field != "memory":
            values = value if isinstance(value, tuple) else [] if value is None else [value]
            choices.append((field, field, [_formatted(item) for item in values]))
    return choices


def _datasets_of(settings: Settings) -> list[str]:
    named = [f"{each}:immutable" if each.is_immutable else str(each) for each in settings.datasets]
    return named or list(map(str, settings.shared_mounts))


def _formatted(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:g}" if isinstance(value, float) else str(value)
