"""Following a page of the manual as a reader would, in a project.

Words after a block's language, which a rendered page doesn't show, say what to do with it:

    ```python file=a.py   saves the file
    ```diff file=a.py     makes its changes; `@@` starts another
    ```console            runs each `$ command`, whose output must have the lines below it, in
                          any order; `...` stands for any text

A Python block whose first line is `# a.py` is saved too, and `# a.py, continued` adds to the file.
Other blocks are passed over.
"""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

_BLOCK = re.compile(r"^```(\w*)(?: file=(\S+))?\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_TITLE = re.compile(r"# (\S+\.py)(, continued)?\n")

PAGES = [
    str(path.relative_to(ROOT))
    for pattern in ("*.md", "docs/**/*.md", "examples/*/*.md")
    for path in sorted(ROOT.glob(pattern))
]


def blocks(page, language):
    found = _BLOCK.findall((ROOT / page).read_text())
    return [text for written_in, _, text in found if written_in == language]


def prose(page):
    return _BLOCK.sub("", (ROOT / page).read_text())


def put_on_path(project):
    project.env["PATH"] = f"{Path(sys.executable).parent}:{project.env['PATH']}"


def follow(page, project):
    """Gives the number of commands that were run."""
    put_on_path(project)
    commands = 0
    for language, file, text in _BLOCK.findall((ROOT / page).read_text()):
        if language == "console":
            for exchange in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
                _converse(project, *exchange.splitlines())
                commands += 1
        elif language == "diff" and file:
            for change in re.split(r"^@@.*\n", text, flags=re.MULTILINE):
                project.edit(file, _side(change, "-"), _side(change, "+"))
        elif file:
            project.write(file, text)
        elif title := _TITLE.match(text):
            before = (project.root / title[1]).read_text() + "\n" if title[2] else ""
            project.write(title[1], before + text)
    return commands


def _side(change, sign):
    return "".join(f"{line[1:]}\n" for line in change.splitlines() if line[:1] in (sign, " ", ""))


def _converse(project, command, *expected):
    done = project.call("sh", "-c", command)
    output = done.stderr + done.stdout
    for line in expected:
        pattern = ".*".join(map(re.escape, line.split("...")))
        assert re.search(f"^{pattern}$", output, re.MULTILINE), f"{command}: {line}\n{output}"
