"""This is what runs in each task of an exported pipeline, which a platform starts."""
