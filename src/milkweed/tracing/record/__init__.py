"""Records a command's calls, and the load on its node."""

__all__ = ["recording", "settings"]
