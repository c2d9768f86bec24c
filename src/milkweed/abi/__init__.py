"""What `run`, the agent, the shim and the pump share. Each module is imported by its own name."""

__all__ = [
    "control",
    "layout",
    "libraries",
    "node_stats",
    "pump",
    "session",
    "settings",
    "transfer_errors",
]
