"""Small tools that know nothing of caching. Each module is imported by its own name."""

__all__ = [
    "clock",
    "console",
    "files",
    "memory_limits",
    "mounts",
    "signals",
    "sizes",
    "start_up",
    "threads",
    "users",
]
