"""Ending a step without a result."""


class Skip(Exception):
    """Raise it to skip this step and all that depend on it. The run still succeeds."""

    def __init__(self, reason: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
