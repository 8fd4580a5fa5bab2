import enum
import os
from dataclasses import dataclass
from pathlib import Path

import pytest

import stepwell as sw
from stepwell.model.errors import UsageError


@sw.step
def use(*arguments):
    return arguments


@dataclass
class Config:
    rate: float = 0.1
    folds: int = 2


class Mode(enum.Enum):
    QUICK = 1
    FULL = 2


@sw.pipeline
def inner(value):
    return use([value], {"key": value})


def helper(limit):
    limit = 5 if limit is None else limit
    return use(limit)


def test_parameters_that_are_only_computed_with_stay_open(planned, capsys):
    @sw.pipeline
    def main(
        alpha: float = 0.5,
        name: str = "a",
        items: tuple[int, ...] = (1, 2),
        data: sw.File = sw.File("s3://team/a.csv"),
        folder: str = "s3://team/eval",
        place: Path = Path("out"),
        config: Config = Config(),  # noqa: B008
        flag: bool = False,
        limit: int | None = None,
    ):
        print("tracing with", alpha)
        use(alpha * 2, -alpha, alpha > 1, f"{name}.txt", name.upper(), "x" + name, config.rate)
        use(data, data.name, sw.File(folder + "/a"), sw.Dir(folder), place / "x", Config(alpha))
        use.map(items)
        use.map(sw.files(os.path.join(folder, "*.csv")))
        inner(flag), inner(limit), inner(config)

    assert planned(main).frozen == []
    assert capsys.readouterr().out == "tracing with 0.5\n"


def loop(x: int = 1):
    for _ in range(x):
        use()


def threshold(x: float = 0.5):
    use() if x * 2 < 1000 else use(use())


def sweep(x: tuple[float, ...] = (0.1,)):
    [use(each) for each in x]


def choice(x: str = "a"):
    {"a": use, "b": inner}[x](1)


def membership(x: str = "a"):
    use() if x in ("a", "b") else None


def naming(x: str = "a"):
    use.options(name=f"train-{x}")()


def field(x: Config = Config()):  # noqa: B008
    loop(x.folds)


def identity(x: Mode = Mode.QUICK):
    use(use()) if x is Mode.FULL else use()


def optional(x: int | None = 3):
    helper(x)


def kind(x: int | str = 3):
    use(use()) if isinstance(x, str) else use()


def listing(x: str = str(Path(__file__).parent)):
    use(*(use() for name in os.listdir(x) if name == "conftest.py"))


def caught(x: int = 1):
    try:
        loop(x)
    except Exception:
        use()


@pytest.mark.parametrize(
    "body",
    [
        loop,
        threshold,
        sweep,
        choice,
        membership,
        naming,
        field,
        identity,
        optional,
        kind,
        listing,
        caught,
    ],
)
def test_a_parameter_that_the_body_decides_by_is_frozen(planned, body, capsys):
    plan = planned(sw.pipeline(body))
    assert (plan.frozen, plan.parameters) == (["x"], [])
    assert "x is frozen at" in (said := capsys.readouterr().err) and "test_shaping.py:" in said


def test_a_frozen_parameter_keeps_the_given_value(planned):
    plan = planned(sw.pipeline(loop), x="3")
    assert [(each.id, each.spec.frozen) for each in plan.stages] == [
        (name, {"x": "3"}) for name in ("use", "use-2", "use-3")
    ]


def test_no_branch_is_taken_that_the_values_do_not_choose(planned):
    taken = []

    @sw.pipeline
    def main(wipe: bool = False, keep: bool = True):
        if wipe or not keep:
            taken.append(True)
        use()

    assert (planned(main).frozen, taken) == (["wipe", "keep"], [])


@pytest.mark.parametrize("body", [lambda x: loop(x), lambda x: naming(x), lambda x: helper(x)])
def test_a_shaping_parameter_needs_a_value(planned, body):
    with pytest.raises(UsageError, match="x shapes the graph, so the export needs its value"):
        planned(sw.pipeline(body))
