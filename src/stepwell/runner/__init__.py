"""A run's loop, and the records that it leaves."""
