"""Runs batches of tasks on this machine, in the same way for a driver and for a job."""
