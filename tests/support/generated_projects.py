"""Makes seeded random projects of several modules, and random edits to them.

    project = GeneratedProject(seed)
    project.write(folder)   # pipeline.py has the steps in `project.steps`, and a pipeline `main`
    edit = project.edit()   # then write again; `edit.affected` names the steps that must run

A step takes no argument. Its result spells out every piece that it ran, so it changes exactly when
one of those is edited. `main` returns a dict from each step's name to its result.
"""

import random
from dataclasses import dataclass, field
from pathlib import Path

MODULES = ("pkg.base", "util", "pkg.sub.deep", "extra")

# Ways to define a callable `{n}`, which returns `{e}`: its own mark and its callees' results.
# `{i}` is where its body imports things.
SHAPES = (
    "def {n}():\n    {i}\n    return {e}",
    "def {n}(mark={m}):\n    {i}\n    return [mark, {c}]",
    "{n}_MARK = {m}\ndef {n}():\n    {i}\n    return [{n}_MARK, {c}]",
    "{n}_CONF = {{}}\n{n}_CONF['k'] = {m}\ndef {n}():\n    {i}\n    return [{n}_CONF['k'], {c}]",
    "@functools.lru_cache(maxsize=None)\ndef {n}():\n    {i}\n    return {e}",
    "def {n}_make(mark):\n    def inner():\n        {i}\n        return [mark, {c}]\n"
    "    return inner\n{n} = {n}_make({m})",
    "def {n}_with(mark):\n    {i}\n    return [mark, {c}]\n{n} = functools.partial({n}_with, {m})",
    "def {n}_wrap(inner):\n    @functools.wraps(inner)\n    def outer():\n"
    "        return [{m}, *inner()]\n    return outer\n"
    "@{n}_wrap\ndef {n}():\n    {i}\n    return [{c}]",
    "class {n}_Base:\n    def get(self):\n        {i}\n        return {e}\n"
    "class {n}_Child({n}_Base):\n    @property\n    def value(self):\n        return self.get()\n"
    "def {n}():\n    return {n}_Child().value",
    "@dataclasses.dataclass\nclass {n}_Callable:\n    mark: int\n    def __call__(self):\n"
    "        {i}\n        return [self.mark, {c}]\n{n} = {n}_Callable({m})",
    "def {n}_entry():\n    {i}\n    return [{c}]\n"
    "{n}_TABLE = {{'mark': lambda: {m}, 'rest': {n}_entry}}\n"
    "def {n}():\n    return [{n}_TABLE['mark'](), *{n}_TABLE['rest']()]",
)
STEP = "@sw.step(retries={r})\ndef {n}():\n    {i}\n    return {e}"

# Ways to reach `{n}` in module `{m}`: an import, and the expression to call.
ROUTES = (
    ("import {m}", "{m}.{n}"),
    ("import {m} as {a}", "{a}.{n}"),
    ("from {m} import {n}", "{n}"),
    ("from {m} import {n} as {n}_again", "{n}_again"),
)


@dataclass
class Call:
    """One piece calls another, which it imports in one of several ways."""

    callee: "Piece"
    route: tuple[str, str]
    lazy: bool


@dataclass(eq=False)
class Piece:
    """A piece is a generated callable or step, whose result shows its mark and what it called."""

    name: str
    module: str
    shape: str
    mark: int
    calls: list[Call] = field(default_factory=list)
    remarks: int = 0

    def reaches(self, other: "Piece") -> bool:
        return self is other or any(call.callee.reaches(other) for call in self.calls)


@dataclass(frozen=True)
class Edit:
    """An edit has been made to the project, and exactly the affected steps must run again."""

    description: str
    affected: frozenset[str]


class GeneratedProject:
    """This is a random project, which knows which steps each of its edits affects."""

    def __init__(self, seed: int, pieces: int = 12, steps: int = 4) -> None:
        self._random = random.Random(seed)
        self._marks = 0
        self._pieces: list[Piece] = []
        for index in range(pieces):
            self._add(MODULES[index * len(MODULES) // pieces], self._random.choice(SHAPES))
        self._steps = [self._add("pipeline", STEP) for _ in range(steps)]

    @property
    def steps(self) -> list[str]:
        return [step.name for step in self._steps]

    def edit(self) -> Edit:
        piece = self._random.choice(self._pieces)
        kind = self._random.choice(["mark", "mark", "mark", "call", "remarks", "new piece"])
        earlier = self._pieces[: self._pieces.index(piece)]
        # A new call stays within its module, so that the same modules are loaded as before.
        neighbours = [e for e in earlier if e.module == piece.module and e.shape != STEP]
        if kind == "remarks":
            piece.remarks += 1
        elif kind == "new piece":
            shape = self._random.choice(SHAPES)
            self._pieces.append(Piece(self._name(), piece.module, shape, self._mark()))
        elif kind == "call" and neighbours:
            piece.calls.append(Call(self._random.choice(neighbours), ROUTES[0], lazy=False))
        else:
            kind, piece.mark = "mark", self._mark()
        users = [step.name for step in self._steps if step.reaches(piece)]
        affected = frozenset(users if kind in ("mark", "call") else ())
        return Edit(f"{kind}: {piece.module}.{piece.name}", affected)

    def files(self) -> dict[str, str]:
        files = {"pkg/__init__.py": "", "pkg/sub/__init__.py": ""}
        for module in (*MODULES, "pipeline"):
            pieces = [piece for piece in self._pieces if piece.module == module]
            head = ["import dataclasses", "import functools"]
            head += [line for piece in pieces for line in _imports(piece, lazy=False)]
            files[module.replace(".", "/") + ".py"] = "\n".join([*head, *map(_text, pieces), ""])
        results = ", ".join(f"{name!r}: {name}()" for name in self.steps)
        files["pipeline.py"] = (
            f"import stepwell as sw\n{files['pipeline.py']}"
            f"@sw.pipeline\ndef main():\n    return {{{results}}}\n"
        )
        return files

    def write(self, folder: Path) -> None:
        for name, text in self.files().items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)

    def _add(self, module: str, shape: str) -> Piece:
        piece = Piece(self._name(), module, shape, self._mark())
        helpers = [each for each in self._pieces if each.shape != STEP]
        for callee in self._random.sample(helpers, min(len(helpers), self._random.randint(1, 2))):
            route = self._random.choice(ROUTES)
            piece.calls.append(Call(callee, route, lazy=self._random.random() < 0.6))
        self._pieces.append(piece)
        return piece

    def _name(self) -> str:
        return f"p{len(self._pieces)}"

    def _mark(self) -> int:
        self._marks += 1
        return 1000 + self._marks  # of one length, so that an edit keeps the file's size


def _spell(call: Call, template: str) -> str:
    module = call.callee.module
    return template.format(m=module, n=call.callee.name, a=module.replace(".", "_") + "_alias")


def _imports(piece: Piece, lazy: bool) -> list[str]:
    calls = [c for c in piece.calls if c.callee.module != piece.module and c.lazy == lazy]
    return [_spell(call, call.route[0]) for call in calls]


def _text(piece: Piece) -> str:
    calls = ", ".join(
        _spell(call, "{n}" if call.callee.module == piece.module else call.route[1]) + "()"
        for call in piece.calls
    )
    opening = "; ".join([f'"Docstring {piece.remarks}."', *_imports(piece, lazy=True)])
    text = piece.shape.format(
        n=piece.name,
        m=piece.mark,
        c=calls,
        e=f"[{piece.mark}, {calls}]",
        i=opening,
        r=piece.remarks,
    )
    return "# A remark.\n\n" * piece.remarks + text
