"""Runs this node's two trials (policy/trials.py) on its reads, and gives the plan their results."""

from milkweed.abi.layout import SMALL_FILE, Shortcut
from milkweed.reading.plan import Facts, Need
from milkweed.reading.policy.trials import ShardTrial, WindowTrial
from milkweed.reading.shortcuts import Shortcuts


class Trials:
    def __init__(self, shortcuts: Shortcuts) -> None:
        self._shortcuts = shortcuts
        self.shards, self.window = ShardTrial(shortcuts.state), WindowTrial()
        self.scanned_in_window: set[int] = set()  # shards, now or earlier
        self._window_pays = True  # An arbiter has the last word.

    @property
    def window_pays_here(self) -> bool:
        return self.window.pays

    def inform(self, facts: Facts) -> None:
        facts.window_pays = self._window_pays
        facts.reads_shards_whole = facts.is_load_counted or self.shards.may_load(facts.size)

    def count_load(self, facts: Facts) -> None:
        """Counts a load before it begins, so that many readers at once do not all get one."""
        is_a_shard = facts.need == Need.FILE and facts.size >= SMALL_FILE and not facts.is_virtual
        if is_a_shard and not facts.is_load_counted:
            self.shards.count_load(facts.size)
            facts.is_load_counted = True

    def count_window_read(self, facts: Facts, hit: bool) -> None:
        if self.window.observe(facts, hit):
            self.follow_result(self.window.pays)

    def follow_result(self, pays: bool) -> None:
        paid, self._window_pays = self._window_pays, pays
        if pays and not paid:
            self._shortcuts.withdraw(Shortcut.POOL_FULL)
