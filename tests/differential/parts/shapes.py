"""Maps, dynamic pipelines, and runs inside a step."""

from differential.parts.part import GATHER, Part

INNER = """
@sw.step
def scale_N(item, x):
    return item * x
@sw.pipeline
def inner_N(x: int = 0):
    return CALL
"""
CALL = {"CALL": ["scale_N(2, x)", "scale_N.map([2, 3], x=x)"]}
NESTED = {"reused_in": (), "is_chain": False, "is_steady": False}

PARTS = [
    Part(
        "maps.of-result",
        """
        @sw.step
        def items_N(x):
            return [x, 7][: 1 + x % 2]
        @FOCUS
        def square_N(item):
            return item * item
        @sw.step
        def add_N(item, x):
            return item + x
        """,
        "out_N = gather_N(add_N.map(square_N.map(items_N(x)), x=x).pairs())",
    ).after(GATHER),
    Part(
        "maps.alike",
        "@FOCUS\ndef show_N(item):\n    return repr(item)",
        "out_N = gather_N(x, show_N.map(ITEMS[:: 1 if n == 1 else -1]))",
        choices={
            "ITEMS": ["[1, 1.0, True]", "[[1], (1,)]", "[{'a': 1, 'b': 2}, {'b': 2, 'a': 1}]"]
        },
    ).after(GATHER),
    Part(
        "maps.incomplete",
        """
        @FOCUS
        def check_N(item, x):
            if item == x % 2:
                raise PROBLEM("no rows")
            return item
        """,
        """
        checked_N = check_N.options(allow_failures=1).map([0, 1], x=x)
        out_N = gather_N(checked_N, checked_N.failed)
        """,
        choices={"PROBLEM": ["sw.Skip", "ValueError"]},
    ).after(GATHER),
    Part(
        "maps.own-items",
        """
        @FOCUS
        def sort_N(rows, x):
            rows.append(x)
            rows.sort()
            return rows
        """,
        "out_N = gather_N(sort_N.map([[3, 1], [3, 1]], x=x))",
    ).after(GATHER),
    Part(
        "dynamic.recursive",
        """
        @FOCUS
        def halve_N(value):
            return value // 2
        @sw.pipeline(dynamic=True)
        def shrink_N(value, x):
            return gather_N(value, x) if value < 3 else shrink_N(halve_N(value), x)
        """,
        "out_N = shrink_N(4 * n, x)",
        is_chain=False,
    ).after(GATHER),
    Part(
        "dynamic.branches",
        """
        @FOCUS
        def fit_N(kind, x):
            return [kind, x]
        @sw.pipeline(dynamic=True)
        def choose_N(x):
            return fit_N.map(["odd"], x=x) if x % 2 else fit_N("even", x)
        """,
        "out_N = gather_N(choose_N(x), choose_N(3))",
        is_chain=False,
    ).after(GATHER),
    Part(
        "nested.run",
        """
        @FOCUS
        def outer_N(x):
            run = sw.run(inner_N, params={"x": x})
            return tell(run.status, run.result)
        """,
        "out_N = outer_N(x)",
        choices=CALL,
        **NESTED,
    ).after(INNER),
    Part(
        "nested.sweep",
        """
        @FOCUS
        def trial_N(rate, x):
            return sw.run(inner_N, params={"x": x + rate}, quiet=True).result
        """,
        "out_N = gather_N(trial_N.map([1, 2], x=x))",
        choices=CALL,
        **NESTED,
    ).after(INNER + GATHER),
    Part(
        "nested.reading",
        """
        @sw.step
        def write_N(x):
            Path("rate_N.txt").write_text(str(x))
        @sw.step
        def read_N():
            return Path("rate_N.txt").read_text()
        @sw.pipeline
        def inner_N():
            return read_N()
        @FOCUS
        def outer_N():
            return tell(sw.run(inner_N).result)
        """,
        "out_N = outer_N.options(after=[write_N(x)])()",
        **NESTED,
    ),
    Part(
        "nested.draws",
        """
        RNG_N = random.Random(SEED)
        @sw.step
        def draw_N(item):
            return [RNG_N.random()]
        @sw.pipeline
        def inner_N():
            return draw_N("a")
        @FOCUS
        def trial_N(number):
            return sw.run(inner_N, quiet=True).result
        @sw.step
        def count_N(draws, x):
            return tell(x, len(set(map(tuple, draws))))
        """,
        "draws_N = trial_N.map([1, 2])\nout_N = count_N(draws_N, x)",
        seed="fixed",
        **NESTED,
    ),
    Part(
        "nested.configured",
        """
        CONFIG_N = {"rate": 0}
        @sw.step
        def look_N():
            return CONFIG_N["rate"]
        @sw.pipeline
        def inner_N():
            return look_N()
        @FOCUS
        def trial_N(rate):
            CONFIG_N["rate"] = rate
            return sw.run(inner_N, quiet=True).result
        """,
        "out_N = gather_N(trial_N.map([x, 5]))",
        **NESTED,
    ).after(GATHER),
    Part(
        "maps.async",
        """
        @FOCUS
        async def fetch_N(item, x):
            await asyncio.sleep(0)
            return item + x
        """,
        "out_N = gather_N(fetch_N.map([1, 2], x=x), fetch_N(3, x))",
    ).after(GATHER),
    Part(
        "maps.at-exit",
        """
        @FOCUS
        def train_N(x):
            return tell(x)
        @sw.step
        def notify_N(trained):
            with open("notified_N.txt", "a") as file:
                print(trained, file=file)
        """,
        "out_N = train_N(x)\nsw.on_exit(notify_N, out_N)",
        reused_in=(),
        is_steady=False,
        is_chain=False,
        stays=True,
    ),
]
