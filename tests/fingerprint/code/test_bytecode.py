"""The quick reader of bytecode agrees with `dis`."""

import argparse
import asyncio.base_events
import dis
import re
from pathlib import Path

import pytest

from stepwell.fingerprint.code.bytecode import _instructions
from stepwell.fingerprint.values.introspection import nested_code

NAMING = {*dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hasconst} - {dis.opmap.get("KW_NAMES")}
MANY_NAMES = "def f():\n" + "".join(f"    v{n} = g{n}.a{n}({n}.5)\n" for n in range(300))


def by_dis(code):
    for each in dis.get_instructions(code):
        if "FAST" in each.opname and isinstance(each.argval, tuple):
            yield from zip(re.findall("(?:LOAD|STORE)_FAST", each.opname), each.argval, strict=True)
        elif each.opname not in ("EXTENDED_ARG", "NOP", "LOAD_FAST_AND_CLEAR"):
            yield each.opname, each.argval if each.opcode in NAMING else None


@pytest.mark.parametrize("module", [argparse, asyncio.base_events, None])
def test_each_instruction_has_the_name_and_the_argument_that_dis_gives(module):
    source = Path(module.__file__).read_text() if module else MANY_NAMES
    for code in nested_code(compile(source, "x.py", "exec")):
        found = [(n, e if dis.opmap[n] in NAMING else None) for n, e in _instructions(code)]
        assert found == list(by_dis(code))
