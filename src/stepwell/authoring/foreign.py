"""This module has moved to `actions`."""

from collections.abc import Collection

from stepwell.authoring.actions import Action


class ForeignCommand(Action):  # moved
    """Ask `action_of(function)` instead of testing for this class."""

    @property
    def identity(self) -> Collection[str]:
        return self.identity_variables
