"""The scheduler takes events and gives commands. It does no I/O and reads no clock."""
