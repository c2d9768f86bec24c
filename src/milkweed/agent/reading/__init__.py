"""A read that missed: plan.py says what to do next, and executor.py does it."""

from milkweed.agent.reading.executor import Executor
from milkweed.agent.reading.prefetch import Backlog
from milkweed.agent.reading.source_reader import SourceReader
from milkweed.agent.reading.timing import keep_timing

__all__ = ["Backlog", "Executor", "SourceReader", "keep_timing", "simulation"]
