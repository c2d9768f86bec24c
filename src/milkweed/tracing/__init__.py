"""Tracing. `record` and `report` meet only at `format`."""
