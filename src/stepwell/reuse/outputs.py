"""This module has moved."""

from stepwell.observe.machine import Machine
from stepwell.reuse.kinds import OutputFile

OUTPUT = OutputFile.name  # moved
file_state = Machine.digest_and_size  # moved
