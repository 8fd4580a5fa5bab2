"""What a release makes public must keep working, so any change of it is a deliberate one."""

import os
from pathlib import Path

import click
import pytest
from support import surface

PINNED = Path(__file__).with_name("surface.txt")


def test_the_public_surface_is_as_pinned(project, monkeypatch):
    monkeypatch.delenv("STEPWELL_STORE", raising=False)
    described = surface.describe(project)
    if os.environ.get("RENEW_SURFACE"):
        PINNED.write_text(described)
    assert described == PINNED.read_text(), "If it is meant, run this with RENEW_SURFACE=1."


@pytest.mark.parametrize("name", surface.commands())
def test_a_command_has_an_example_and_help_for_each_option(name):
    command = surface.commands()[name]
    assert f"stepwell {name}" in command.help.partition("Example")[2]
    options = [each for each in command.params if isinstance(each, click.Option)]
    assert [each.opts for each in options if not each.help] == []
