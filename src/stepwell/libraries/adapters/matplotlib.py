"""Matplotlib. It keeps its style and its open figures in the process."""

from __future__ import annotations

import sys
from typing import Any

from ..interface import Adapter, OptionAccess, OptionValues, Taker


def _options_in(parameters: Any) -> OptionValues:
    found = dict(dict.items(parameters))
    del found["backend_fallback"]
    # Any other backend belongs to the screen or the notebook of one process.
    found["backend"] = "agg" if str(found["backend"]).lower() == "agg" else None
    return found


def _write_options(matplotlib: Any, options: OptionValues) -> None:
    matplotlib.rcParams.update({name: each for name, each in options.items() if name != "backend"})
    if options.get("backend"):
        matplotlib.use(options["backend"])


def _has_open_figures() -> bool:
    """The next task would draw on a figure that is open, whoever opened it."""
    helpers = sys.modules.get("matplotlib._pylab_helpers")
    return bool(helpers and helpers.Gcf.figs)


def _close_figures() -> None:
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


ADAPTER = Adapter(
    options=OptionAccess(
        read=lambda matplotlib: _options_in(matplotlib.rcParams),
        defaults=lambda matplotlib: _options_in(matplotlib.rcParamsOrig),
        write=_write_options,
        cosmetic=("backend",),
    ),
    styles=(("<plots>", r"matplotlib\.(pyplot\.)?(rcParams|rc\b|style\.use)|seaborn\.set"),),
    style_takers=(
        Taker("matplotlib", "__getitem__ _get", "RcParams", lambda *_, **__: ["<plots>"]),
    ),
    has_leftovers=_has_open_figures,
    output_modules=("matplotlib.pyplot",),
    shows_its_files=True,
    caches=(
        ("XDG_CACHE_HOME", "matplotlib/"),
        ("HOME", ".matplotlib/"),
        ("MPLCONFIGDIR", "fontlist-"),
        ("MPLCONFIGDIR", "tex.cache/"),
    ),
    config_folders=("matplotlib",),
    discard_drawings=_close_figures,
    keeps_no_state=True,
    caches_files=True,
    only_stamps=True,
)
