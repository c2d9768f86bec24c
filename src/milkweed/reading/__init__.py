"""A read that missed: plan.py says what to do next, and executor.py does it."""

from milkweed.reading.backlog import Backlog
from milkweed.reading.executor import Executor
from milkweed.reading.requests import Requests
from milkweed.reading.source_reader import SourceReader
from milkweed.reading.timing import keep_timing

__all__ = ["Backlog", "Executor", "Requests", "SourceReader", "keep_timing", "simulation"]
