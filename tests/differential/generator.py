"""Choosing a project's parts and their places, by a seed."""

import ast
import random
import re
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from textwrap import dedent, indent

from differential.parts import KINDS, PARTS
from differential.parts.part import Part

# A large library is imported about twenty times for one project, so few have one.
LIBRARIES = {"": 160, "numpy": 28, "pandas": 7, "torch": 4, "sklearn": 1}
EXTRAS = ("edited", "moved", "fresh-again", "job-again")


@dataclass(frozen=True)
class Placed:
    """A part in its pipeline, with its choices made."""

    part: Part
    number: int
    source: str = "n"  # its `x`: the parameter, a constant, or the key of an earlier part
    home: str = ""  # its code is in a "module", or in a "linked" package outside the project
    wrapper: str = ""  # its body is a "called" pipeline of its own, or a "dynamic" one

    @property
    def key(self):
        """Its entry in the pipeline's result."""
        return f"part_{self.number}"


@dataclass(frozen=True)
class Project:
    """All that a seed decides. Each default is the simplest choice."""

    parts: tuple[Placed, ...]
    far: tuple[str, ...]  # the steps that are sent to a job
    seed: int
    extras: tuple[str, ...]  # the modes that it gets besides those that all get
    ships: bool = False  # a job gets a copy of the project
    jobs: int = 1  # `-j` in the modes that don't set it
    observe: str = "auto"
    refreshes: bool = False  # only the `far` steps get a fresh interpreter, which is quicker
    is_ascii: bool = False  # the locale's encoding

    @property
    def is_script(self):
        """Whether it is run as `python pipeline.py`."""
        return any(each.part.guard for each in self.parts)

    def typed(self, n):
        """Give the parameters as they are typed, for the first set or the second."""
        declared = [each.part.parameter for each in self.parts if each.part.parameter]
        return {"n": str(n)} | {re.match(r"\w+", each[0])[0]: each[n] for each in declared}

    def params(self, n):
        return {name: ast.literal_eval(text) for name, text in self.typed(n).items()}

    def follows_all(self, placed):
        """Whether all earlier calls are upstream of this part, and none of them drew."""
        if not (place := self.parts.index(placed)):
            return True
        last = self.parts[place - 1]
        takes_x = place == 1 or re.search(r"(?<![\w'])x\b(?!=)", last.part.body)
        is_next = last.part.is_chain and placed.source == last.key
        return bool(takes_x and is_next and self.follows_all(last))


def matching(pattern):
    """Give the parts of a kind, or those whose name matches a glob."""
    return [part for part in PARTS if part.kind == pattern or fnmatchcase(part.name, pattern)]


def generate(seed, kinds=KINDS, size=None, library=None):
    """Make a project of `size` parts. Each of `kinds` is used once before any is used again."""
    rng = random.Random(seed)
    drawn = rng.choices([*LIBRARIES], [*LIBRARIES.values()])[0]
    size = size or rng.choice([2, 2, 2, 3, 3])
    parts = _choose(rng, kinds, size, drawn if library is None else library)
    placed = _place(rng, [_fill(rng, part, number) for number, part in enumerate(parts, 1)])
    names = [name for each in placed for name in _focus_names(each.part.code)]
    wanted = [name for each in placed if each.part.ignored for name in _focus_names(each.part.code)]
    return Project(
        placed,
        tuple(wanted or rng.sample(names, min(len(names), rng.choice([1, 1, 2])))),
        seed,
        extras=EXTRAS if size == 1 else (rng.choice(EXTRAS),),
        refreshes=size > 1 and rng.random() < 0.7,
        ships=bool(wanted) or rng.random() < 0.4,
        jobs=rng.choice([1, 2]),
        # The fallback observer is known to miss what native code does.
        observe="python" if rng.random() < 0.12 and not any(p.library for p in parts) else "auto",
        is_ascii=rng.random() < 0.08 and all("".join(p.parameter).isascii() for p in parts),
    )


def _choose(rng, kinds, size, library):
    def has_library(pattern):
        return any(part.library == library for part in matching(pattern))

    patterns = rng.sample(kinds, len(kinds))
    patterns.insert(0, patterns.pop(max(range(len(kinds)), key=lambda i: has_library(patterns[i]))))
    chosen = []
    for pattern in patterns * size:
        fitting = [part for part in matching(pattern) if _fit(part, chosen)]
        with_library = [part for part in fitting if part.library == library]
        fitting = with_library or [part for part in fitting if not part.library] or fitting
        if fitting and len(chosen) < size:
            # A refusal hides the results of all other parts.
            weights = [0.4 if part.refusal in ("may", "must") else 1 for part in fitting]
            chosen += rng.choices(fitting, weights)
    rng.shuffle(chosen)
    # The others' files lie in the working folder, so that has to change first.
    return sorted(chosen, key=lambda part: not part.folder)


def _fit(part, others):
    def clash(one, other):
        # A script has no command line on which to type a parameter.
        return (one.guard and other.parameter) or set(one.claims) & set(other.claims)

    return not any(clash(part, other) or clash(other, part) for other in others)


def _fill(rng, part, number):
    words = {word: rng.choice(values) for word, values in part.choices.items()}
    words["SEED"] = str(number * 1000 + rng.randrange(900))

    def fill(text):
        text = dedent(text).strip("\n")
        for word, value in words.items():
            text = re.sub(
                rf"(?m)(^ +)?\b{word}\b",
                lambda found, value=value: indent(value, found[1] or ""),
                text,
            )
        return re.sub(r"_N\b", f"_{number}", text)

    texts = ("code", "body", "guard", "names", "ignored")
    return replace(
        part,
        **{name: fill(getattr(part, name)) for name in texts},
        files={fill(name): text for name, text in part.files.items()},
        data={fill(name): text for name, text in part.data.items()},
        modules={fill(name): fill(text) for name, text in part.modules.items()},
        parameter=tuple(map(fill, part.parameter)),
    )


def _place(rng, parts):
    placed = []
    for number, part in enumerate(parts, 1):
        keys = [each.key for each in placed]
        source = rng.choice(["n", "n", "3", *keys, *keys[-1:] * 2] if keys else [*"nnnnn3"])
        home = rng.choices(["", "module", "linked"], [14, 5, 1])[0]
        wrapper = rng.choices(["", "called", "dynamic"], [8, 1, 1])[0]
        placed.append(Placed(part, number, source, *([] if part.stays else [home, wrapper])))
    return tuple(placed)


def _focus_names(code):
    found = re.findall(r"@FOCUS\n *(?:async )?def (\w+)|(?m:^)(\w+) = .*\bTAGS\b", code)
    return [step or command for step, command in found]
