"""The base for commands that another tool's format describes."""

from collections.abc import Collection, Mapping

from stepwell.authoring.actions import DeclaredCode
from stepwell.authoring.command import Command


class ForeignCommand(Command):
    """A command that starts its program in its own way.

    Its code is `description`: all that decides what it does, but for its arguments, its image and
    the `variables` that it sets. Those may be secret, so only slow digests of them are stored.
    The variables in `inherited` count as it finds them.
    """

    image = ""  # takes the place of its target's
    gpus: int | None = None  # 0 for none; else wanted only if its target names no number
    folders: Collection[str] = ()  # of this machine, that it mounts or uploads to
    remedy = ""  # how its users accept the reads that can't be checked
    # Variables that follow from its place in the run, and so count only if it reads them.
    identity: Collection[str] = ()

    def __init__(
        self, name: str, description: str, variables: Mapping[str, str], inherited: Collection[str]
    ) -> None:
        from stepwell.authoring.template import Script

        self.__name__ = name
        self.template = description
        self.script = Script(description, (), tuple(sorted(inherited)))
        self.variables = variables
        self.code = DeclaredCode("the task", description, description, variables)
        self.inherited_variables = self.script.variables

    def identify(self, index: int, ignored: Mapping[str, object]) -> Mapping[str, str]:
        """The `identity` of an item, from its position and the arguments that aren't in its key."""
        return {}

    def is_log(self, path: str) -> bool:
        """Whether others may add to a file that it wrote, without undoing its result."""
        return False
