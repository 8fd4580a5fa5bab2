"""Jobs as tasks on a Ray cluster."""
