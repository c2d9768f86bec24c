"""The job's own changes. protocol.py has the rules; the other modules only carry them out.

Each module is imported by its own name: `run` must not load what only the agent needs.
"""

__all__ = ["changes", "fences", "lease", "promises", "protocol", "ties", "unfenced", "writes"]
