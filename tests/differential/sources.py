"""Writing a generated project's files."""

import re
from textwrap import indent

MODULES = """
    argparse array ast asyncio atexit bz2 collections colorsys configparser contextlib contextvars
    csv dataclasses decimal enum fractions functools glob gzip io itertools json logging lzma
    multiprocessing os random re shutil sqlite3 subprocess sys tempfile threading time types uuid
    warnings weakref duckdb sklearn torch
"""
IMPORTS = {
    **{name: f"import {name}" for name in MODULES.split()},
    "Path": "from pathlib import Path",
    "ProcessPoolExecutor": "from concurrent.futures import ProcessPoolExecutor",
    "ThreadPoolExecutor": "from concurrent.futures import ThreadPoolExecutor",
    "np": "import numpy as np",
    "pd": "import pandas as pd",
    "sw": "import stepwell as sw",
    "tell": "from common import tell",
}
COMMON = '''\
import json
import zlib

def tell(*seen):
    """Give what a step saw, and a number that follows from it."""
    text = json.dumps(seen)
    return {"n": zlib.crc32(text.encode()) % 1000, "seen": json.loads(text)}
'''
CONFIG = """\
observe: {observe}
plain_tags: [far]
profiles:
  job:
    compute:
      far: {{backend: {backend}, env: {{IN_JOB: "1"}}}}
"""
GUARD = """
if __name__ == "__main__":
    options = ast.literal_eval(sys.argv[1])
    n = options["params"]["n"]
{}
    print(json.dumps(sw.run(main, **options).to_json()))
"""


def write_project(project, root):
    """A linked package is written beside the root."""
    for name, text in _files(project).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, encoding="utf-8")
    for each in project.parts:
        if each.home == "linked":
            package = root / f"steps_{each.number}"
            package.rename(root.parent / f"{root.name}-{package.name}")
            package.symlink_to(f"../{root.name}-{package.name}")


def _files(project):
    folder = project.parts[0].part.folder
    backend = "shipping" if project.ships else "local"
    files = {
        "stepwell.yaml": CONFIG.format(observe=project.observe, backend=backend),
        ".gitignore": "".join(f"{each.part.ignored}\n" for each in project.parts),
        "common.py": COMMON,
    }
    top, body = ["ROOT = Path(__file__).absolute().parent"] if folder else [], []
    for each in project.parts:
        part = each.part
        files |= part.files | part.data
        files |= {f"{folder}/{name}": text for name, text in part.files.items() if folder}
        files |= {f"{name}.py": _module(text) for name, text in part.modules.items()}
        code = _tagged(part.code, project.far)
        if each.home:
            suffix = "/__init__.py" if each.home == "linked" else ".py"
            files[f"steps_{each.number}{suffix}"] = _module(code)
            code = f"from steps_{each.number} import *"
        definition, call = _wiring(each, folder)
        top.append(f"# {part.name}\n{code}\n{definition}")
        body.append(call)
    body.append("return {" + ", ".join(f'"{p.key}": {p.key}' for p in project.parts) + "}")
    declared = ["n: int = 1", *(p.part.parameter[0] for p in project.parts if p.part.parameter)]
    top.append(f"@sw.pipeline\ndef main({', '.join(declared)}):")
    top.append(indent("\n\n".join(body), "    "))
    if guards := [each.part.guard for each in project.parts if each.part.guard]:
        top.append(GUARD.format(indent("\n".join(guards), "    ")))
    return files | {"pipeline.py": _module("\n".join(top))}


def _wiring(placed, folder):
    """Give the pipeline that wraps a part's body, if there is one, and the lines for `main`."""
    number = placed.number
    # A `File`'s relative path starts at the root, and in plain Python at the working folder.
    body = re.sub(r"AT\((f?'.*?')\)", r"str(ROOT / \1)" if folder else r"\1", placed.part.body)
    outputs = [name for name in ("out", "draws") if re.search(rf"(?m)^{name}_{number} =", body)]
    result = "{" + ", ".join(f'"{name}": {name}_{number}' for name in outputs) + "}"
    x = placed.source + '["out"]["n"]' * placed.source.startswith("part")
    if not placed.wrapper:
        return "", f"x = {x}\n{body}\n{placed.key} = {result}"
    body = indent(f"{body}\nreturn {result}", "    ")
    header = f"@sw.pipeline(dynamic={placed.wrapper == 'dynamic'})\ndef wire_{number}(x, n):"
    return f"{header}\n{body}\n", f"{placed.key} = wire_{number}({x}, n)"


def _tagged(code, far):
    def step(found):
        return "@sw.step" + '(tags=["far"])' * (found[2] in far) + found[1]

    def command(found):
        return found[1] + ', tags=["far"]' * (found[2] in far)

    code = re.sub(r"@FOCUS(\n *(?:async )?def (\w+))", step, code)
    return re.sub(r"(?m)^((\w+) = .*), TAGS\b", command, code)


def _module(text):
    """Put the imports that the text needs before it."""
    needed = [
        line
        for name, line in IMPORTS.items()
        if re.search(rf"(?<![\w./'\"-]){name}[.()]", text) and f"    {line}\n" not in text
    ]
    return "\n".join([*needed, "", text, ""])
