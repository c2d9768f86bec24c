"""Reads traces, and says what they show. This is all of `milkweed report`."""

__all__ = ["analysis", "exports", "model", "page", "reading", "summary"]
