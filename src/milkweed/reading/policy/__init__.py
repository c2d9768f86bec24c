"""The heuristics that stand alone: each takes measurements, and gives the plan one fact."""

__all__ = ["crowd", "pace", "patterns", "residence", "throttle", "trials"]
