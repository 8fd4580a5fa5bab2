"""Kedro projects on disk: a real one with pandas and scikit-learn, and small ones made to order."""

import random
import shutil
import sys
import textwrap
from pathlib import Path

from support.projects import Project

KEDRO = str(Path(sys.executable).with_name("kedro"))
RENTS = Path(__file__).parents[1] / "integrations" / "kedro" / "rents"

_IMPORTS = """\
import os
from functools import partial, wraps
from kedro.pipeline import Node, Pipeline

"""
_REGISTRY = """

def register_pipelines():
    return {"__default__": Pipeline(nodes())}
"""


class KedroProject(Project):
    def __init__(self, root):
        super().__init__(root)
        self.env |= {"DO_NOT_TRACK": "1", "KEDRO_DISABLE_TELEMETRY": "1", "COLUMNS": "200"}
        self.env.pop("KEDRO_ENV", None)
        self.write(".gitignore", "data/\nconf/local/\n*.log*\n")
        (root / "conf/local").mkdir(parents=True)

    def rents(self, flats=200):
        shutil.copytree(RENTS, self.root, dirs_exist_ok=True)
        dice, rows = random.Random(0), ["id,district,area,rooms,rent"]
        for number in range(flats):
            area, district = dice.randint(20, 160), dice.choice("abc")
            rows.append(f"{number},{district},{area},{area // 30},{area * 9 + dice.randint(0, 99)}")
        self.write("data/01_raw/flats.csv", "\n".join(rows) + "\n")
        self.write("data/01_raw/districts.csv", "district,distance\na,1\nb,4\nc,9\n")
        return self

    def small(self, code, catalog="{}", parameters="{}", settings=""):
        """`code` defines `nodes()`. Kedro imports pandas if it can, which doubles a run's time."""
        for library in ("pandas", "numpy"):
            self.write(f"../outside/{library}.py", "raise ImportError")
        self.write("../outside/absent-1.dist-info/METADATA", "Name: absent\nVersion: 1")
        self.write("../outside/absent-1.dist-info/RECORD", "pandas.py,,\nnumpy.py,,")
        self.env["PYTHONPATH"] = str(self.root.parent / "outside")
        self.write("pyproject.toml", (RENTS / "pyproject.toml").read_text().replace("rents", "app"))
        self.write("src/app/__init__.py", "")
        self.write("src/app/settings.py", settings)
        self.write("src/app/pipeline_registry.py", _IMPORTS + textwrap.dedent(code) + _REGISTRY)
        self.write("conf/base/catalog.yml", catalog)
        self.write("conf/base/parameters.yml", parameters)
        return self

    def run(self, *flags, target=".", **options):
        return super().run(*flags, target=target, **options)

    def read(self, name):
        return (self.root / name).read_text()


def ran(report):
    return {step for step, status in report.statuses.items() if status != "reused"}
