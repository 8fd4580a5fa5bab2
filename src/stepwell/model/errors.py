"""These are all of Stepwell's errors. Those of libraries are translated at the boundary."""


class StepwellError(Exception):
    """A fault that is shown as its cause and its remedy, without a traceback.

    `message` states the cause, `hint` gives the remedy, and `where` names the user's file and line.
    """

    def __init__(self, message: str, hint: str = "", where: str = "") -> None:
        super().__init__(message, hint, where)
        self.message = message
        self.hint = hint
        self.where = where

    def __str__(self) -> str:
        cause = f"{self.where}: {self.message}" if self.where else self.message
        return f"{cause}\n{self.hint}" if self.hint else cause


class UsageError(StepwellError):
    """The user has made a mistake in the call, the config or the graph."""

    def _render_traceback_(self) -> list[str]:
        """Give a notebook the lines to show in place of Stepwell's own frames.

        They quote the user's line, because a cell's file name doesn't tell where that is.
        """
        import linecache

        file, _, number = self.where.rpartition(":")
        source = linecache.getline(file, int(number)).strip() if number.isdecimal() else ""
        cause, *rest = f"UsageError: {self}".splitlines()
        return [cause, *([f"    {source}"] if source else []), *rest]


class StorageError(StepwellError):
    """A folder, bucket or URL can't be read or written."""


class DamagedError(StorageError):
    """Something that the store should hold is missing or altered."""


class UnhashableError(StepwellError):
    """A value can't be digested whole."""
