"""Pipeline code calls this package: it has steps, pipelines, references, data and the context."""
