"""Defines what a trace is on disk. docs/internals/trace-format.md describes it."""

__all__ = ["layout", "manifest"]
