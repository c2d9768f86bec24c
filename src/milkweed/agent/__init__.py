"""The process that serves one job on one node. life.py has its life, and node.py its parts."""

__all__ = ["process"]
