"""Its names have moved."""

from stepwell.store.liveness import new_job_folder  # moved

__all__ = ["new_job_folder"]
