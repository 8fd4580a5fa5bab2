"""A target's own packages: the driver resolves them once, and each machine installs them once."""
