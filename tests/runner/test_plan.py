import stepwell as sw


@sw.step
def load(n):
    if n == 0:
        raise sw.Skip("nothing")
    return list(range(n))


@sw.step
def square(x):
    return x * x


@sw.step
def join(a, b):
    return [a, b]


@sw.step
def report():
    return None


@sw.pipeline
def main(n: int = 2, x: int = 5, extra: int = 7):
    sw.on_exit(report)
    square.options(name="items").map([1, 2, extra])
    return join.options(name="last")(join(load(n), square(x)), 0)


def verdicts(lines):
    return {name: (line.status, *line.depends_on) for name, line in lines.items()}


def test_a_plan_says_what_the_next_run_does_and_writes_nothing(inline):
    assert verdicts(inline.plan(main)) == {
        "report": ("will_run",),
        "items": ("will_run",),
        "load": ("will_run",),
        "square": ("will_run",),
        "join": ("depends", "load", "square"),
        "last": ("depends", "join"),
    }
    assert not inline.folder.exists()
    inline.run(main)
    lines, done = inline.plan(main, extra=8), inline.run(main, extra=8)
    assert lines["items"].items == {"will_run": 1, "reused": 2}
    for name, line in lines.items():
        assert line.status == {"ran": "will_run", "reused": "reused"}[done.statuses[name]]
        assert line.reasons == done.steps[name].reasons


def test_a_skip_is_certain_though_another_input_has_to_run(inline):
    inline.run(main, n=0)
    found = verdicts(inline.plan(main, n=0, x=6))
    assert found["square"] == ("will_run",)
    assert found["load"] == found["join"] == found["last"] == ("skipped",)


def test_what_needs_a_step_that_will_fail_depends_on_that(inline):
    @sw.pipeline
    def wrong_index():
        return join(square(load(2)[5]), 0)

    inline.run(wrong_index)
    lines = inline.plan(wrong_index)
    assert verdicts(lines) == {
        "load": ("reused",),
        "square": ("will_fail",),
        "join": ("depends", "square"),
    }
    assert "has no item 5" in lines["square"].error


def test_a_skip_is_certain_though_another_input_will_fail(inline):
    @sw.pipeline
    def both():
        return join(square(load(2)[5]), load(0))

    inline.run(both)
    found = verdicts(inline.plan(both))
    assert (found["square"], found["join"]) == (("will_fail",), ("skipped",))


def test_a_dynamic_pipeline_stands_for_its_steps_until_they_are_known(inline):
    @sw.pipeline(dynamic=True)
    def fan_out(xs):
        return [square(x) for x in xs]

    @sw.pipeline
    def outer(expands: bool):
        numbers = load(2)
        return join(fan_out(numbers), 0) if expands else numbers

    assert verdicts(inline.plan(outer, expands=True)) == {
        "load": ("will_run",),
        "fan_out": ("depends", "load"),
        "join": ("depends", "fan_out"),
    }
    inline.run(outer, expands=False)
    assert list(verdicts(inline.plan(outer, expands=True)).values()) == [
        ("reused",),
        ("will_run",),
        ("will_run",),
        ("depends", "square", "square-2"),
    ]
