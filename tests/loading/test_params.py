import dataclasses
import enum
import inspect
from collections.abc import Sequence
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest

import stepwell as sw
from stepwell.loading.request import convert_params, literal_or_text

NOTHING = inspect.Parameter.empty


class Speed(enum.Enum):
    FAST = "quick"


@dataclasses.dataclass
class Settings:
    rate: float
    depth: int = 1


class Model(pydantic.BaseModel):
    rate: float


def converted(annotation, given=NOTHING, default=NOTHING):
    def main(value): ...

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameter = inspect.Parameter("value", kind, annotation=annotation, default=default)
    main.__signature__ = inspect.Signature([parameter])
    return convert_params(sw.pipeline(main), {} if given is NOTHING else {"value": given})["value"]


@pytest.mark.parametrize(
    ("annotation", "given", "expected"),
    [
        (int, "1_000", 1000),
        (float, "1", 1.0),
        (float, 1, 1.0),
        ("float", "1e-3", 0.001),
        (Annotated[int, "rows"], "3", 3),
        (str, "007", "007"),
        (bool, "False", False),
        (bool, "yes", True),
        (int | None, "none", None),
        (str | int, "3", 3),
        (Literal["a", 2], "2", 2),
        (Speed, "FAST", Speed.FAST),
        (Speed, "quick", Speed.FAST),
        (date, "2025-01-31", date(2025, 1, 31)),
        (datetime, "2025-01-31", datetime(2025, 1, 31)),
        (timedelta, "1h30m", timedelta(minutes=90)),
        (Path, "a b", Path("a b")),
        (sw.File, "s3://b/a,b.csv", sw.File("s3://b/a,b.csv")),
        (sw.Dir | None, Path("data"), sw.Dir("data")),
        (list[float], "0.1, 2", [0.1, 2.0]),
        (list[float], "[0.1, 2]", [0.1, 2.0]),
        (list[float], [1], [1.0]),
        (list[str], "", []),
        (Sequence[str], "[a,b]", ["a", "b"]),
        (list[sw.File], '["a,b"]', [sw.File("a,b")]),
        (list[sw.File], ["a"], [sw.File("a")]),
        (tuple[int, str], "1,2", (1, "2")),
        (dict[str, float], '{"a": 1}', {"a": 1.0}),
        (Settings, '{"rate": 1}', Settings(1.0)),
        (Model, '{"rate": 1}', Model(rate=1)),
        (NOTHING, "[1]", [1]),
        (NOTHING, "text", "text"),
        (list[str], "['age', \"it's, b\"]", ["age", "it's, b"]),
        (list[str], "'a','b'", ["a", "b"]),
        (list[str], "(a, O'Brien,)", ["a", "O'Brien"]),
        (list[str], "[a-z],f(x)", ["[a-z]", "f(x)"]),
        (list[int | None], "[1, None]", [1, None]),
        (list[Speed], "['FAST']", [Speed.FAST]),
        (list[tuple[int, float]], "[(1, 2)]", [(1, 2.0)]),
        (tuple[int, ...], "(64,)", (64,)),
        (tuple, "()", ()),
        (tuple[int, str], "1, 'valid'", (1, "valid")),
        (set[int], "{2, 1}", {1, 2}),
        (dict[int, float], "{0: 1, 1: .5}", {0: 1.0, 1: 0.5}),
        (dict, "{'a': (1, None), 'b': [true, -inf]}", {"a": (1, None), "b": [True, -1e999]}),
        (Settings, "{'rate': 1e-3,}", Settings(0.001)),
        (Literal["a"], "'a'", "a"),
        (str | list[str], "['a']", ["a"]),
        (str, "['a']", "['a']"),
        (NOTHING, "{'a': [(1, True)]}", {"a": [(1, True)]}),
        (NOTHING, "False", False),
        (NOTHING, "None", None),
        (NOTHING, "'None'", "None"),
        (NOTHING, "10_000", 10_000),
        *((NOTHING, text, text) for text in ("2024_01", "[0-9]+", "{name}", "(draft)", "1,5", "")),
    ],
)
def test_a_parameter_is_converted_by_its_annotation(annotation, given, expected):
    assert repr(converted(annotation, given)) == repr(expected)


@pytest.mark.parametrize(
    ("default", "given", "expected"),
    [
        ("a", "1", "1"),
        (1, "2", 2),
        (1, "0.5", 0.5),
        (0.5, "1", 1.0),
        (True, "no", False),
        (5, "None", None),
        ("l2", "None", None),
        ("sum", "none", "none"),
        ((1,), "(2, 'a')", (2, "a")),
    ],
)
def test_without_an_annotation_the_default_decides(default, given, expected):
    assert repr(converted(NOTHING, given, default)) == repr(expected)


def test_a_default_is_the_same_argument_as_its_text():
    assert repr(converted(float, default=1)) == "1.0"
    assert converted(sw.File, default="a.csv") == sw.File("a.csv")
    assert converted(Path, default="a") == Path("a")


@pytest.mark.parametrize(
    ("annotation", "given", "words"),
    [
        (int, "1.5", "a whole number"),
        (float, "0,5", "such as 0.5"),
        (bool, "maybe", "true or false"),
        (date, "31/01/2025", "such as 2025-01-31"),
        (Literal["ridge", "lasso"], "rigde", "Did you mean 'ridge'"),
        (tuple[int, int], "1", "Give 2 values"),
        (list[int], "1,x", r"doesn't convert to list\[int\]"),
        (Settings, '{"rate": 1, "dept": 2}', "Did you mean 'depth'"),
        (Settings, "{rate: 1}", "rate has no quotes"),
        (list[str], "['a', b]", "b has no quotes"),
        (list[str], "[a, b", "never closed"),
        (list[str], "[\u2018a\u2019]", "invalid character"),
        (list[str], "None", "To allow None"),
        (list[int], "[2**3]", "doesn't convert"),
        (str | list[str], "['a'", "never closed"),
        (NOTHING, "{'a': 1", "never closed"),
        (NOTHING, "['a', print(1)]", "print has no quotes"),
        (Settings, "settings.json", "Give a JSON object"),
        (dict[str, int], "a=1", "Give a JSON object"),
        (Model, '{"rate": "x"}', "doesn't convert to Model"),
        (sw.File, "", "doesn't convert to File"),
        (int, NOTHING, "-p value=VALUE"),
    ],
)
def test_a_wrong_parameter_gets_a_suggestion(annotation, given, words):
    with pytest.raises(sw.UsageError, match=words) as raised:
        converted(annotation, given)
    assert raised.value.where.startswith(__file__)


@pytest.mark.parametrize(("text", "value"), [("1.e-3", 0.001), (".5E+2", 50), ("1_000.5", 1000.5)])
def test_a_float_without_a_type_reads_as_in_python(text, value):
    assert literal_or_text(text) == value
