"""What one task leaves in a process, or inherits from the import, never hides in a result."""

import pytest

MAPS = """
    import functools, itertools, random
    SEEN, COUNTER, TOTAL = [], itertools.count(), 0
    HANDLE = open("table.txt")
    random.seed(0)

    @functools.cache
    def table():
        return Path("table.txt").read_text()

    @functools.cache
    def mode():
        return os.environ["MODE"]

    @functools.cache
    def region():
        return sw.context().labels["region"]

    class Model:
        loaded = None

    def cached_file(n): return table()
    def cached_variable(n): return mode()
    def cached_label(n): return region()
    def appends(n): return SEEN.append(n) or len(SEEN)
    def counts(n): return next(COUNTER)
    def draws(n): return random.random()
    def inherited(n): return HANDLE.read()
    def default(n, seen=[]): return seen.append(n) or len(seen)
    def argument(n, seen): return seen.append(n) or len(seen)

    def assigns(n):
        global TOTAL
        TOTAL += 1
        return TOTAL

    def on_class(n):
        fresh, Model.loaded = Model.loaded is None, n
        return fresh

    def lazy_state(n):
        import registry
        registry.NAMES.append(n)
        return len(registry.NAMES)

    def sets_variable(n):
        os.environ["COUNT"] = os.environ.get("COUNT", "") + "x"
        return os.environ["COUNT"]

    def in_library(n):
        import decimal
        decimal.getcontext().prec -= 1
        return decimal.getcontext().prec

    @sw.pipeline
    def main():
        items = list(range(6))
        steps = [cached_file, cached_variable, cached_label, appends, counts, draws, inherited]
        steps += [default, assigns, on_class, lazy_state, sets_variable, in_library]
        results = {each.__name__: sw.step(each).map(items) for each in steps}
        return results | {"argument": sw.step(argument).map(items, seen=[])}
"""


def test_map_items_that_share_a_process_are_as_if_alone(project):
    project.write("registry.py", "NAMES = []")
    project.pipeline(MAPS)
    for version in ("old", "new"):
        project.write("table.txt", version)
        report = project.run("-j", "1", "--label", f"region={version}", env={"MODE": version})
        distinct = {name: set(values) for name, values in report["result"].items()}
        assert {name: values for name, values in distinct.items() if len(values) > 1} == {}
        readers = {"cached_file", "cached_variable", "cached_label", "inherited"}
        assert all(distinct[name] == {version} for name in readers)
    assert {name for name, status in report.statuses.items() if status == "ran"} == readers


SEEDS = """
    import decimal, random
    import numpy as np

    @sw.step
    def draw(n):
        return [random.random(), np.random.rand(), str(decimal.Decimal(1) / 3)]

    @sw.pipeline
    def main(seed: int = -1, digits: int = 28):
        if seed >= 0:
            random.seed(seed)
            np.random.seed(seed)
        decimal.getcontext().prec = digits
        random.random() if seed < 0 else None
        return draw.map([1, 2, 3])
"""


@pytest.mark.slow
def test_seeds_and_options_set_in_the_body_count(project):
    project.pipeline(SEEDS)
    unseeded = project.run()["result"]
    assert len({number for item in unseeded for number in item[:2]}) == 6
    assert project.run()["result"] == unseeded
    one = project.run("-p", "seed=1")["result"]
    assert one[0] == one[1] == one[2]
    two = project.run("-p", "seed=2")
    assert two["result"] != one
    assert ("global", "numpy.random.<seed>") in two.reasons("draw")
    assert project.run("-p", "seed=1").statuses == {"draw": "reused"}
    assert project.run("-p", "digits=3")["result"][0][2] == "0.333"


WORK_AT_IMPORT = {
    "polars": "import polars as pl\n"
    "def work(): return pl.DataFrame({'a': range(50_000)}).sort('a').group_by('a').len().height",
    "openmp": "import numpy as np\nfrom sklearn.cluster import KMeans\n"
    "def work(): return len(KMeans(2, n_init=1).fit(np.arange(9_000.0).reshape(-1, 3)).labels_)",
}


@pytest.mark.slow
@pytest.mark.parametrize("library", WORK_AT_IMPORT)
def test_threaded_work_at_import_neither_hangs_nor_costs_reuse(project, library):
    project.write("heavy.py", WORK_AT_IMPORT[library] + "\nROWS = work()")
    project.write("factor.txt", "1")
    project.pipeline("""
        import heavy

        @sw.step
        def total():
            return (heavy.work() == heavy.ROWS) * int(Path("factor.txt").read_text())

        @sw.pipeline
        def main():
            return total()
    """)
    assert project.run()["result"] == 1
    assert project.run().statuses == {"total": "reused"}
    project.write("factor.txt", "2")
    assert project.run()["result"] == 2
