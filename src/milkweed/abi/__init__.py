"""What `run`, the agent, the shim and the pump share. Each module is imported by its own name."""

__all__ = [
    "control",
    "layout",
    "libraries",
    "pump",
    "session",
    "settings",
    "tally",
    "transfer_errors",
]
