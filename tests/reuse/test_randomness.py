"""Each task has its own random numbers, and equal calls are results of their own."""

import json
import random
import sys

import numpy as np
import pytest

WAYS = {
    "forks": "",
    # With a thread that a fork would miss, each task process is a fresh interpreter.
    "fresh": "import threading as t\nt.Thread(target=time.sleep, args=[600], daemon=True).start()",
    "job": "",
}


def write(project, text, way="forks"):
    project.pipeline(text)
    path = project.root / "pipeline.py"
    path.write_text(f"{path.read_text()}\n{WAYS[way]}\n")
    target = "compute: {__default__: {env: {WHERE: job}}}" if way == "job" else ""
    project.write("stepwell.yaml", target)


def plain(project):
    code = "import json, pipeline; print(json.dumps(pipeline.main()))"
    return json.loads(project.call(sys.executable, "-c", code).stdout)


def numbers(value):
    return [n for each in value for n in numbers(each)] if isinstance(value, list) else [value]


def are_distinct(value):
    return len(set(numbers(value))) == len(numbers(value))


EVERY_KIND = """
    import random
    import numpy as np
    SEED = {seed}
    if SEED is not None:
        random.seed(SEED)
        np.random.seed(SEED)
    MODERN, LEGACY = np.random.default_rng(SEED), np.random.RandomState(SEED)
    LEGACY.normal()  # leaves a spare number in it
    PLAIN, PARENT = random.Random(SEED), np.random.default_rng(SEED and 7)

    def jitter(rng):
        return lambda: rng.random()

    JITTER = jitter(random.Random(SEED and 8))

    @sw.step
    def draw(n, given, rate=0.1):
        import lazy
        own = [MODERN.random(), LEGACY.normal(), PLAIN.gauss(), JITTER(), given["rng"].random()]
        return [random.random(), np.random.rand(), PARENT.spawn(1)[0].random(), lazy.draw(), *own]

    @sw.pipeline
    def main(rate: float = 0.1):
        given = {{"rng": np.random.default_rng(SEED and 9)}}
        items = draw.map([1, 1, 2], given=given, rate=rate)
        return [draw(1, given, rate), draw(1, given, rate), items]
"""
LAZY = "import random\nRNG = random.Random(10)\ndef draw(): return RNG.random()"


def test_unseeded_generators_give_no_two_tasks_the_same_numbers(project):
    project.write("lazy.py", LAZY)
    write(project, EVERY_KIND.format(seed=None))
    first = project.run()["result"]
    assert len(numbers(first)) == 45 and are_distinct(first)
    assert project.run("--no-cache")["result"][0][:3] != first[0][:3]


def test_seeded_streams_are_distinct_and_follow_from_the_seed_alone(project):
    project.write("lazy.py", LAZY)
    write(project, EVERY_KIND.format(seed=5))
    first = project.run("-j", "2")["result"]
    assert are_distinct(first)
    assert project.run("-j", "1", "-p", "rate=0.2")["result"] == first
    again = project.run()
    assert (again["result"], set(again.statuses.values())) == (first, {"reused"})
    write(project, EVERY_KIND.format(seed=6))
    assert not {row[0] for row in first[2]} & {row[0] for row in project.run()["result"][2]}


@pytest.mark.slow
@pytest.mark.parametrize("way", ["fresh", "job"])
def test_seeded_streams_are_the_same_in_every_kind_of_process(project, way):
    project.write("lazy.py", LAZY)
    write(project, EVERY_KIND.format(seed=5))
    forked = project.run()["result"]
    write(project, EVERY_KIND.format(seed=5), way)
    assert project.run("--no-cache")["result"] == forked


CHAIN = """
    import random
    import numpy as np
    RNG = np.random.default_rng(1)

    @sw.step
    def load(shuffled): return random.random() if shuffled else 0
    @sw.step
    def train(*_): return [random.random(), np.random.rand(), RNG.random()]

    @sw.pipeline
    def main(shuffled: bool = False):
        random.seed(3)
        np.random.seed(4)
        left, right = load(shuffled), load(False)
        return [random.random(), train(left, right)]
"""


@pytest.mark.parametrize("way", ["forks", pytest.param("job", marks=pytest.mark.slow)])
def test_a_step_keeps_the_scripts_numbers_while_nothing_before_it_drew(project, way):
    write(project, CHAIN, way)
    expected = plain(project)
    assert project.run()["result"] == expected
    _, (moved, *kept) = project.run("-p", "shuffled=true")["result"]
    assert moved != expected[1][0] and kept == expected[1][1:]


def test_a_result_is_not_reused_for_another_stream(project):
    write(
        project,
        """
        import random
        random.seed(0)
        @sw.step
        def prepare(rate): return rate
        @sw.step
        def train(rate): return random.random()
        @sw.pipeline
        def main(rates: list[float]): return [train(prepare(rate)) for rate in rates]
        """,
    )
    project.run("-p", "rates=0.1,0.2")
    report = project.run("-p", "rates=0.2")
    assert report["result"] == [random.Random(0).random()]
    assert report.statuses == {"prepare": "reused", "train": "ran"}
    assert report.reasons("train") == [("stream", "random")]


def test_each_new_seed_in_the_body_gives_the_scripts_numbers(project):
    write(
        project,
        """
        import random
        import numpy as np
        @sw.step
        def load(): return 0
        @sw.step
        def train(_): return [random.random(), np.random.rand()]
        @sw.pipeline
        def main():
            results = []
            for seed in (1, 2, 3):
                random.seed(seed)
                np.random.seed(seed)
                results.append(train(load()))
            return results
        """,
    )
    assert project.run()["result"] == plain(project)


def test_generators_that_no_other_task_has_give_the_scripts_numbers(project):
    write(
        project,
        """
        import numpy as np
        from numpy.random import default_rng
        @sw.step
        def make(seed): return default_rng(seed)
        @sw.step
        def spawn(): return default_rng(0).spawn(2)
        @sw.step
        def draw(rng): return rng.random()
        @sw.step
        def advance(rng): return rng.random(), rng
        @sw.pipeline
        def main():
            alike = [draw(np.random.RandomState(0)) for _ in range(2)]
            items = draw.map([default_rng(1), default_rng(1)]), draw.map(spawn())
            threaded = advance(make(2))
            return [alike, items, draw(make(3)), threaded[0], draw(threaded[1])]
        """,
    )
    assert project.run()["result"] == plain(project)


def test_a_generator_stays_shared_however_it_is_handed_on(project):
    write(
        project,
        """
        import copy, random
        from numpy.random import default_rng
        RNG = default_rng(0)
        @sw.step
        def make(): return default_rng(1)
        @sw.step
        def hand_on(rng): return rng
        @sw.step
        def twice(): return [[default_rng(2)]] * 2
        @sw.step
        def draw(rng): return rng.random()
        @sw.step
        def draw_first(held): return held[0].random()
        @sw.step
        def draw_global(): return RNG.random()
        @sw.step
        def draw_copy(): return copy.deepcopy(RNG).random()
        @sw.pipeline
        def main():
            made, own = make(), random.Random(3)
            results = [draw(made), draw(hand_on(made)), draw(RNG), draw_global()]
            return [results, draw_copy(), draw_copy(), draw.map([own] * 2), draw_first.map(twice())]
        """,
    )
    assert are_distinct(project.run()["result"])


def test_a_dynamic_body_has_a_stream_that_plan_agrees_with(project):
    write(
        project,
        """
        import random
        random.seed(0)
        @sw.step
        def trial(rate): return [rate, random.random()]
        @sw.pipeline(dynamic=True)
        def search(): return trial(random.random())
        @sw.pipeline
        def main():
            first = search()
            return [first, search(), trial.options(after=[first])(2)]
        """,
    )
    result = project.run()["result"]
    expected = random.Random(0)
    assert result[0] == [expected.random(), expected.random()]
    assert are_distinct(result)
    assert {step["status"] for step in project.json("plan", "pipeline.py")["steps"]} == {"reused"}


def test_draws_in_a_steps_own_pool_count(project):
    write(
        project,
        """
        import multiprocessing
        import numpy as np
        np.random.seed(0)
        def sample(_): return np.random.rand()
        @sw.step
        def simulate(name):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                return pool.map(sample, [0])[0]
        @sw.pipeline
        def main(names: list[str]): return [simulate(name) for name in names]
        """,
    )
    assert project.run("-p", "names=b")["result"] == [np.random.RandomState(0).rand()]
    assert are_distinct(project.run("-p", "names=a,b")["result"])


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 2**40])
@pytest.mark.extras
def test_pytorch_follows_the_rule(project, seed):
    write(
        project,
        f"""
        import torch
        torch.manual_seed({seed})
        SHUFFLE = torch.Generator().manual_seed(1)
        @sw.step
        def train(n):
            weight = torch.nn.Linear(1, 1).weight.item()
            return [weight, torch.randn(1).item(), torch.rand(1, generator=SHUFFLE).item()]
        @sw.pipeline
        def main(): return [train(0), train(0), train.map([0, 0, 1])]
        """,
    )
    result = project.run("-j", "2")["result"]
    assert result[0] == plain(project)[0] and are_distinct(result)
    assert project.run("-j", "1", "--no-cache")["result"] == result


TRIALS = """
    import uuid
    @sw.step
    def load(): return 0
    @sw.step
    def trial(data): return uuid.uuid4().hex
    @sw.pipeline
    def main(count: int = 5):
        calls = [trial(0) for _ in range(count)]
        chained = [trial(load()) for _ in range(2)]
        return [calls, trial.map([1] * count), trial.map([1] * count), chained]
"""


@pytest.mark.parametrize("way", ["forks", pytest.param("job", marks=pytest.mark.slow)])
def test_equal_calls_and_items_are_results_of_their_own(project, way):
    write(project, TRIALS, way)
    first = project.run("-j", "1")["result"]
    assert len(numbers(first)) == 17 and are_distinct(first)
    again = project.run("-j", "2")
    assert (again["result"], set(again.statuses.values())) == (first, {"reused"})
    more = project.run("-p", "count=6")["result"]
    assert are_distinct(more) and (more[0][:5], more[1][:5]) == (first[0], first[1])


def test_calls_that_turn_out_equal_keep_their_results_whichever_comes_first(project):
    write(
        project,
        """
        import uuid
        @sw.step(cache=False)
        def load(name):
            while name == os.environ["LAST"] and not Path("tried").exists():
                time.sleep(0.01)
            return 0
        @sw.step(cache=False)
        def tell(_): Path("tried").touch()
        @sw.step
        def trial(data): return uuid.uuid4().hex
        @sw.pipeline
        def main():
            trials = [trial(load("a")), trial(load("b"))]
            tell(trials[os.environ["LAST"] == "a"])
            return trials
        """,
    )
    first = project.run("-j", "2", env={"LAST": "a"})["result"]
    (project.root / "tried").unlink()
    assert are_distinct(first)
    assert project.run("-j", "2", env={"LAST": "b"})["result"] == first


def test_a_generator_that_is_made_on_first_use_is_shared(project):
    project.pipeline("""
        import functools, random
        RNG, TABLE, OWN = None, {}, None

        @functools.cache
        def cached(seed): return random.Random(seed)

        def by_name(name):
            if name not in TABLE:
                TABLE[name] = random.Random(2)
            return TABLE[name]

        class Sampler:
            rng = None
            @classmethod
            def draw(cls):
                if cls.rng is None:
                    cls.rng = random.Random(3)
                return cls.rng.random()

        @sw.step
        def draw(_):
            global RNG, OWN
            if RNG is None:
                RNG = random.Random(4)
            OWN = random.Random(5)
            lazy = [cached(1).random(), by_name("a").random(), Sampler.draw(), RNG.random()]
            return lazy, OWN.random()

        @sw.pipeline
        def main(): return [draw(0), draw(1), draw.map([1, 1, 2])]
    """)
    first, second, items = project.run()["result"]
    assert first == plain(project)[0]
    assert are_distinct([lazy for lazy, _ in [first, second, *items]])
    assert {own for _, own in [first, second, *items]} == {random.Random(5).random()}
    assert project.run("--no-cache", "-j", "1")["result"] == [first, second, items]


def test_runs_inside_the_items_of_a_map_draw_numbers_of_their_own(project):
    project.pipeline("""
        import random
        random.seed(1)
        RNG = random.Random(2)

        @sw.step
        def shared(): return random.random()
        @sw.step
        def own(): return RNG.random()
        @sw.pipeline
        def inner(): return [own(), shared()]

        @sw.step
        def trial(_): return sw.run(inner).result

        @sw.pipeline
        def main(): return trial.map([1, 2])
    """)
    assert are_distinct(project.run("-j", "1")["result"])


def test_a_restored_state_is_a_seed_and_mere_drawing_is_none(project):
    project.pipeline("""
        import numpy as np
        np.random.rand(100_000)

        @sw.step
        def draw(): return np.random.rand()

        @sw.pipeline
        def main(restores: bool = False):
            if restores:
                np.random.set_state(np.random.RandomState(3).get_state())
            return draw()
    """)
    project.run()
    assert project.run().statuses == {"draw": "reused"}
    assert project.run("-p", "restores=true")["result"] == np.random.RandomState(3).rand()
