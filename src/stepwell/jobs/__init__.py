"""Batches that run as jobs on an engine. The driver and a job talk only through the store."""
