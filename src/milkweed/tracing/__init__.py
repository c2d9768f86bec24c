"""Records a job's file calls. `format` is all that the report shares with `record`."""
