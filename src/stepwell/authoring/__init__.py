"""What pipeline code calls: steps, pipelines, references, data and the context."""
