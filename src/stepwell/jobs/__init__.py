"""Sends batches to their targets, and holds both ends of a job: the driver's and the worker's."""
