"""The `milkweed` command. Each subcommand is a module, imported only when it is used."""

from milkweed.base.start_up import import_quickly

__all__ = ["main"]


def main() -> None:
    import_quickly()
    from milkweed.cli.moved_clock import start_again_if_moved

    start_again_if_moved()
    from milkweed.cli import group

    group.main()
