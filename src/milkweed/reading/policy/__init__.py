"""The heuristics that stand alone: each takes measurements, and gives the plan one fact."""

__all__ = ["contention", "pace", "residence", "throttle", "trials"]
