"""The wrapper: starts or joins the node's agent, runs the command, and prints the summary.

Each module is imported by its own name, so that a command loads only what it needs.
"""

__all__ = ["auditing", "command", "job", "running", "stage", "summary", "supervisor"]
