"""The backends of `local` targets whose steps can't be forks of the driver."""
