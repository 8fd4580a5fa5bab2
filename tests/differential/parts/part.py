"""The pieces that pipelines are generated from."""

from dataclasses import dataclass, field, replace
from textwrap import dedent

# A part's `reused_in` is one of these, or empty. Only its `@FOCUS` steps may run in other modes.
IF_UNTOUCHED = ("reused", "moved", "fresh-again", "job-again")
ALWAYS = (*IF_UNTOUCHED, "return")

GATHER = "\n@sw.step\ndef gather_N(*results):\n    return tell(results)\n"


@dataclass(frozen=True)
class Part:
    """A few steps and their wiring, as source text.

    `_N` at the end of a name becomes the part's number, in paths too. `@FOCUS` is `@sw.step` for
    the steps that may be sent to a job, and `TAGS` does that for a command.

    The body has `x`, a number that may come from an earlier part, and the parameter `n`, which is 1
    or 2. It sets `out_N` to a step's `tell(...)`, which must be as in plain Python, and from which
    later parts take their `x`. It may set `draws_N` to a list of random numbers for each task.
    """

    name: str  # the kind, a dot, and the variant
    code: str  # at the top level of a module
    body: str  # in the pipeline
    guard: str = ""  # under the main guard, which makes the pipeline a script
    # Each key is a word in the part's source, and one of its values takes its place.
    choices: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)  # in the working folder
    data: dict = field(default_factory=dict)  # in the project root, named by `AT("path")`
    modules: dict = field(default_factory=dict)  # the source of each, by name
    ignored: str = ""  # a line of `.gitignore`
    library: str = ""
    claims: tuple = ()  # what no other part of the pipeline may use
    reused_in: tuple = ALWAYS  # the modes in which none of its steps may run
    is_steady: bool = True  # its steps without `@FOCUS` are reused, whatever `reused_in` says
    parameter: tuple = ()  # its declaration, and the two literals that are typed for it
    seed: str = ""  # what its draws follow from: "fixed", "parameter" or nothing
    keeps_numbers: bool = False  # its first draws are by a single step, which takes `x`
    is_chain: bool = True  # none of its steps draws, and all are upstream of `out_N`
    copies: bool = False  # its steps change what they are given, so plain Python must give copies
    names: str = ""  # a pattern that a refusal has to match, or with `warns` the run's output
    warns: bool = False
    # The run "may" or "must" fail with a remedy, or may do so "elsewhere" than in forks.
    refusal: str = ""
    gaps: tuple = ()  # the modes that are left out, as `docs/state.md` says that they differ
    stays: bool = False  # it works only in the pipeline's own file and body
    folder: str = ""  # the working folder that it changes to

    @property
    def kind(self):
        return self.name.partition(".")[0]

    def after(self, code):
        """Give this part with shared code before its own."""
        return replace(self, code=dedent(code) + dedent(self.code))
