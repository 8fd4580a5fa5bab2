"""This package finds, imports, traces and checks a pipeline. Start reading at `loader`."""
