import json
import subprocess
import sys

DRIVER = """
import json, os, sys, time
from datetime import datetime
from pathlib import Path
from stepwell.reuse.imports import record_import_reads

def hookable():
    return os.stat, os._Environ.__getitem__, vars(datetime)["now"], __import__, time.strftime

before = hookable()
with record_import_reads(Path.cwd()) as reads:
    import settings
assert all(a is b for a, b in zip(before, hookable())) and settings.strftime is time.strftime
print(json.dumps(reads))
"""
SETTINGS = """\
import glob, os, shutil, click, helpers
from time import strftime
URL = os.getenv("URL")
WIDTH = shutil.which("no/such") or shutil.get_terminal_size()
TEXT = helpers.load("x.txt")
TABLES = glob.glob("data/*.csv"), os.listdir("data")
YEAR = strftime("%Y")
open("log", "w").close()
from stepwell.observe.hooks.recorder import recorder
recorder.note_read("host", "name", "alpha")
"""


def test_reads_are_filed_under_their_statement(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "x.txt").touch()
    (tmp_path / "settings.py").write_text(SETTINGS)
    helpers = (
        "import os\nON = os.path.exists('on')\ndef load(name):\n    return open(name).read()\n"
    )
    (tmp_path / "helpers.py").write_text(helpers)
    assert json.loads(subprocess.check_output([sys.executable, "-c", DRIVER], cwd=tmp_path)) == {
        "helpers": [[2, "path", "on"]],
        "settings": [
            [3, "env", "URL"],
            [4, "env", "COLUMNS"],
            [4, "env", "LINES"],
            [4, "path", "no/such"],
            [5, "file", "x.txt"],
            [6, "glob", "data/*.csv"],
            [6, "listing", "data"],
            [7, "clock", "time.strftime"],
            [10, "host", "name"],
        ],
    }
