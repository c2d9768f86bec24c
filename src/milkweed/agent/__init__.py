"""The process that serves one job on one node. node.py has its life, from start to end."""

__all__ = ["process"]
