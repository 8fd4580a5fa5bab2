"""Random generators that several tasks share: the libraries' own, and generator objects."""

from differential.parts.part import Part

COUNT = """
@sw.step
def count_N(draws, x):
    return tell(x, len({number for pair in draws for number in pair}))
"""
JOIN = "@sw.step\ndef join_N(one, other):\n    return one + other\n"
# Ways to call `draw_N(item, x)`: the body, whether a step draws first, and more code.
CALLS = {
    "one": ("draws_N = [draw_N('all', x)]", True, ""),
    "two": ("draws_N = [draw_N('train', x), draw_N('test', x)]", True, ""),
    "equal": ("draws_N = [draw_N('trial', x) for _ in range(2)]", True, ""),
    "ordered": (
        "first_N = draw_N('a', x)\ndraws_N = [first_N, draw_N.options(after=[first_N])('a', x)]",
        True,
        "",
    ),
    "map": ("draws_N = draw_N.map([0, 1, 2], x=x)", False, ""),
    "long-map": ("draws_N = draw_N.map(list(range(12)), x=x)", False, ""),
    "equal-items": ("draws_N = draw_N.map(['a', 'b', 'a'], x=x)", False, ""),
    "two-maps": ("draws_N = join_N(draw_N.map([0], x=x), draw_N.map([0], x=x))", False, JOIN),
    "step-and-map": ("draws_N = join_N([draw_N(0, x)], draw_N.map([0], x=x))", True, JOIN),
    "moved-items": (
        "draws_N = known_N(draw_N.map(['a', 'b'] if n == 1 else ['c', 'b', 'a'], x=x).pairs())",
        False,
        "@sw.step\ndef known_N(pairs):\n    return [dict(pairs)[item] for item in 'ab']\n",
    ),
    "folds": (
        "draws_N = [fold_N('a', x), fold_N('a', x)]",
        True,
        "@sw.pipeline\ndef fold_N(item, x, *more):\n    return draw_N(item, x, *more)\n",
    ),
    "dynamic": (
        "draws_N = [fold_N('a', x), fold_N('a', x)]",
        True,
        "@sw.pipeline(dynamic=True)\ndef fold_N(item, x, *more):\n"
        "    return draw_N(item, x, *more)\n",
    ),
    "rounds": (
        "draws_N = rounds_N([], x)",
        True,
        "@sw.pipeline(dynamic=True)\ndef rounds_N(done, x, *more):\n"
        "    if len(done) == 2:\n        return done\n"
        "    return rounds_N([*done, draw_N('a', x, *more)], x, *more)\n",
    ),
}
PYTHON_DRAWS = ["IT.random()", "IT.gauss(0, 1)", "IT.sample(range(10**15), 2)[1]"]
NUMPY_DRAWS = ["IT.random()", "IT.normal()", "float(IT.permutation(99) @ np.sqrt(np.arange(99)))"]
WIDE = "dtype=torch.float64"
# The generator's name, the library, the ways to seed it, and the ways to draw.
GLOBALS = {
    "random": (
        "random",
        "",
        ["random.seed(%s)"],
        [d.replace("IT", "random") for d in PYTHON_DRAWS],
    ),
    "numpy": (
        "numpy",
        "numpy",
        ["np.random.seed(%s)", "np.random.set_state(np.random.RandomState(%s).get_state())"],
        [each.replace("IT", "np.random") for each in NUMPY_DRAWS],
    ),
    "pandas": (
        "numpy",
        "pandas",
        ["np.random.seed(%s)"],
        ["float(pd.Series(range(999)).sample(9) @ np.sqrt(np.arange(9)))"],
    ),
    "sklearn": (
        "numpy",
        "sklearn",
        ["import sklearn.utils; np.random.seed(%s)"],
        ["float(sklearn.utils.shuffle(np.arange(99)) @ np.sqrt(np.arange(99)))"],
    ),
    "torch": (
        "torch",
        "torch",
        ["torch.manual_seed(%s)"],
        [
            f"torch.randn(1, {WIDE}).item()",
            f"torch.nn.Linear(1, 1, {WIDE}).bias.item()",
            "hash(tuple(map(int, torch.utils.data.DataLoader(range(30), shuffle=True))))",
        ],
    ),
}
# The library, a generator with a seed and without, and the ways to draw from it.
OBJECTS = {
    "Random": ("", "random.Random(SEED)", "random.Random()", PYTHON_DRAWS),
    "Generator": (
        "numpy",
        "np.random.default_rng(SEED)",
        "np.random.default_rng()",
        [*NUMPY_DRAWS, "IT.spawn(1)[0].random()"],
    ),
    "RandomState": ("numpy", "np.random.RandomState(SEED)", "np.random.RandomState()", NUMPY_DRAWS),
    "TorchGenerator": (
        "torch",
        "torch.Generator().manual_seed(SEED)",
        None,
        [f"torch.rand(1, generator=IT, {WIDE}).item()"],
    ),
}
STEP = "@FOCUS\ndef draw_N(item, x):\n    {}\n"
TAKES = "@FOCUS\ndef draw_N(item, x, rng):\n    {}\n"
AUGMENT = (
    "class Augment_N:\n    def __init__(self):\n        self.rng = MAKE\n"
    "    def __call__(self):\n        rng = self.rng\n        RETURN\n"
)
SAMPLE = "def sample_N(rng):\n    RETURN\n"
# Where a generator object is kept: the code, and what the body passes as `rng`.
HOLDERS = {
    "global": ("RNG_N = MAKE\n" + STEP.format("rng = RNG_N\n    RETURN"), ""),
    "closure": (
        "def sampler_N(rng):\n    def sample():\n        RETURN\n    return sample\n"
        "sample_N = sampler_N(MAKE)\n" + STEP.format("return sample_N()"),
        "",
    ),
    "attribute": (
        f"{AUGMENT}BY_SPLIT_N = {{'train': Augment_N()}}\n"
        + STEP.format("return BY_SPLIT_N['train']()"),
        "",
    ),
    "class": (
        "class Noise_N:\n    rng = MAKE\n" + STEP.format("rng = Noise_N.rng\n    RETURN"),
        "",
    ),
    "partial": (
        f"{SAMPLE}noise_N = functools.partial(sample_N, MAKE)\n" + STEP.format("return noise_N()"),
        "",
    ),
    "iterator": (
        f"{SAMPLE}def batches_N(rng):\n    while True:\n        yield sample_N(rng)\n"
        "BATCHES_N = batches_N(MAKE)\n" + STEP.format("return next(BATCHES_N)"),
        "",
    ),
    "lazy-module": (STEP.format("from noise_N import rng\n    RETURN"), ""),
    "cached": (
        "@functools.cache\ndef get_rng_N():\n    return MAKE\n"
        + STEP.format("rng = get_rng_N()\n    RETURN"),
        "",
    ),
    "first-use": (
        "RNG_N = None\ndef get_rng_N():\n    global RNG_N\n    if RNG_N is None:\n"
        "        RNG_N = MAKE\n    return RNG_N\n" + STEP.format("rng = get_rng_N()\n    RETURN"),
        "",
    ),
    "in-thread": (
        f"{SAMPLE}RNG_N = MAKE\n"
        + STEP.format("return ThreadPoolExecutor(1).submit(sample_N, RNG_N).result()"),
        "",
    ),
    "default": ("@FOCUS\ndef draw_N(item, x, rng=MAKE):\n    RETURN\n", ""),
    "argument": (TAKES.format("RETURN"), "MAKE"),
    "global-as-argument": ("RNG_N = MAKE\n" + TAKES.format("RETURN"), "RNG_N"),
    "in-argument": (AUGMENT + TAKES.format("return rng['train']()"), "{'train': Augment_N()}"),
    "result": ("@sw.step\ndef make_N():\n    return MAKE\n" + TAKES.format("RETURN"), "make_N()"),
    "in-result": (
        f"{AUGMENT}@sw.step\ndef make_N():\n    return [0, Augment_N()]\n"
        + TAKES.format("return rng()"),
        "make_N()[1]",
    ),
}


def drawing(name, code, first="", rng="", **fields):
    """Yield a part for each way to call the step that draws."""
    for shape, (calls, is_single, more) in CALLS.items():
        if rng:
            calls = calls.replace(", x)", ", x, rng_N)").replace("x=x)", "x=x, rng=rng_N)")
            calls = f"rng_N = {rng}\n{calls}"
        yield Part(
            f"{name}-{shape}",
            code + more + COUNT,
            f"{first}{calls}\nout_N = count_N(draws_N, x)",
            keeps_numbers=is_single and bool(fields.get("seed")),
            is_chain=False,
            **fields,
        )


def shared_by_library():
    code = STEP.format("return [DRAW, DRAW]")
    helper = "def seed_all_N(seed):\n    SEED_BY\n"
    for name, (generator, library, seeds, draws) in GLOBALS.items():
        choices = {
            word: [each % seed for each in seeds]
            for word, seed in {"FIX": "SEED", "VARY": "SEED + n", "SEED_BY": "seed"}.items()
        }
        common = {"library": library, "claims": (generator,), "choices": choices | {"DRAW": draws}}
        fixed, name = common | {"seed": "fixed"}, f"seeds.{name}"
        if library != "sklearn":
            yield from drawing(f"{name}-unseeded", code, **common)
        yield from drawing(f"{name}-import", f"FIX\n{code}", **fixed)
        yield from drawing(f"{name}-import-draws", f"FIX\nFIRST_N = DRAW\n{code}", **fixed)
        yield from drawing(f"{name}-helper", f"{helper}seed_all_N(SEED)\n{code}", **fixed)
        yield from drawing(f"{name}-body", code, "FIX\n", **fixed)
        yield from drawing(f"{name}-body-draws", helper + code, "seed_all_N(SEED)\nDRAW\n", **fixed)
        yield from drawing(f"{name}-parameter", code, "VARY\n", seed="parameter", **common)
        yield from drawing(f"{name}-guard", code, guard="FIX", **fixed)
        yield Part(
            f"{name}-in-step",
            f"{helper}@FOCUS\ndef draw_N(x):\n    seed_all_N(x)\n    return tell(DRAW)",
            "out_N = draw_N(draw_N(x)['n'])",
            is_chain=False,
            **common,
        )


def shared_objects():
    for name, (library, seeded, unseeded, draws) in OBJECTS.items():
        for holder, (code, rng) in HOLDERS.items():
            for seed, make in {"fixed": seeded, **({"": unseeded} if unseeded else {})}.items():
                # One that the body passes without a seed is another argument in each run.
                is_new = rng and not seed and "result" not in holder
                yield from drawing(
                    f"generators.{name}-{holder}-{'seeded' if seed else 'unseeded'}",
                    code,
                    rng=rng,
                    choices={
                        "MAKE": [make],
                        "RETURN": ["return [DRAW, DRAW]"],
                        "DRAW": [each.replace("IT", "rng") for each in draws],
                    },
                    modules={"noise_N": "rng = MAKE"} if holder == "lazy-module" else {},
                    library=library,
                    seed=seed,
                    **({"reused_in": (), "is_steady": False} if is_new else {}),
                )


PARTS = [*shared_by_library(), *shared_objects()]
