"""One task of an exported pipeline, which a platform runs with no driver."""
