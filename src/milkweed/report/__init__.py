"""Reads traces, and says what they show."""

__all__ = ["analysis", "exports", "model", "page", "reading", "summary"]
