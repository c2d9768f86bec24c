"""What a trace is on disk. docs/tracing.md describes it."""

__all__ = ["layout", "manifest"]
