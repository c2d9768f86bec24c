"""A read that missed: plan.py says what to do next, and executor.py does it."""

from milkweed.agent.reading.executor import Executor
from milkweed.agent.reading.prefetch import Backlog
from milkweed.agent.reading.source_reader import SourceReader

__all__ = ["Backlog", "Executor", "SourceReader", "simulation"]
