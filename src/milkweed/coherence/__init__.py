"""The job's own changes. protocol.py has the rules; the other modules only carry them out.

Each module is imported by its own name: `run` needs the first, and none of what the others load.
"""

__all__ = ["fences", "keeper", "protocol", "writes"]
