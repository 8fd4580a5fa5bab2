"""What a pipeline's body may do with steps and references."""

import pandas as pd
import pytest

import stepwell as sw


@sw.step
def same(value=None):
    return value


@sw.step
def pair() -> "tuple[int, dict[str, tuple[int, int]]]":
    return 1, {}


@sw.step(retries=1)
def anything(first, /, *rest, flag=False, **named):
    pass


def test_arguments_are_recorded_by_name_with_defaults(calls):
    anything(1, 2, other=3)
    anything.options(name="copy").map([4], flag=True)
    assert calls.arguments == [
        {"first": 1, "*0": 2, "flag": False, "other": 3},
        {"first": [4], "flag": True},
    ]
    assert [(each.name, each.retries) for each in calls.options] == [("anything", 1), ("copy", 1)]


def test_fixed_tuples_unpack_at_any_depth(calls):
    _, table = pair()
    _, right = table["key"]
    assert right._path == (("item", 1), ("item", "key"), ("item", 1))
    anything(*pair())
    assert list(calls.arguments[-1]) == ["first", "*0", "flag"]


def test_only_lazy_iterables_of_references_become_lists(calls):
    anything((same(n) for n in range(2)), map(same, "a"), {"a": same()}.values(), iter([1]))
    lazy = calls.arguments[-1]
    assert [len(lazy[name]) for name in ("first", "*0", "*1")] == [2, 1, 1]
    same(n for n in range(2))
    assert next(calls.arguments[-1]["value"]) == 0


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda r: r and 1, "`if` needs"),
        (lambda r: r > 1, "a comparison needs"),
        (lambda r: 1 in r, "a comparison needs"),
        (lambda r: 1 + r, "arithmetic needs"),
        (lambda r: len(r), r"len\(\) needs"),
        (lambda r: range(r), "a conversion to a number needs"),
        (lambda r: f"{r}", "text needs"),
        (lambda r: same(str(r)), "text needs"),
        (lambda r: r.shape, "`.shape` needs"),
        (lambda r: sw.File(r), r"sw.File\(\) needs"),
        (lambda r: pair()[2], "returns 2 values"),
        (lambda r: list(sw.files("data")), "aren't listed until the run"),
        (lambda r: same.map("text"), "not this str"),
        (lambda r: same.map(pd.DataFrame({"a": [1]})), "not this DataFrame"),
        (lambda r: same.options(retry=1), "Did you mean 'retries'"),
        (lambda r: same.options(gpus=1), "under `compute`"),
        (lambda r: sw.on_exit(r), "needs a step"),
        (lambda r: sw.context(), "is for steps"),
        (lambda r: sw.step(ignore=["path"])(lambda paths: 1), "Did you mean 'paths'"),
        (lambda r: sw.step(lambda: (yield)), "is a generator"),
        (lambda r: sw.pipeline(lambda: (yield)), "is a generator"),
        (lambda r: sw.command("awk '{print $1}'"), "Write literal braces twice"),
    ],
)
def test_a_mistake_names_its_line(calls, use, words):
    with pytest.raises(sw.UsageError, match=words) as raised:
        use(same())
    assert raised.value.where == f"{__file__}:{use.__code__.co_firstlineno}"


def test_unpacking_without_an_annotation_asks_for_one(calls):
    with pytest.raises(sw.UsageError, match="Annotate the step with a fixed tuple"):
        _, _ = same()
