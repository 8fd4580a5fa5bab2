import pytest

from stepwell.authoring.definitions import tracing


class Calls:
    """A trace that only remembers."""

    dynamic = False

    def __init__(self):
        self.arguments = []
        self.options = []

    def add(self, kind, definition, options, arguments, after=(), on_exit=False):
        self.arguments.append(dict(arguments))
        self.options.append(options)
        return options.name


@pytest.fixture
def calls():
    """Makes the test's body a pipeline's body."""
    with tracing(trace := Calls()):
        yield trace
