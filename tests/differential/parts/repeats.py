"""Equal calls and equal items, which are results of their own."""

from differential.parts.draws import COUNT
from differential.parts.part import GATHER, Part

TRIAL = "@FOCUS\ndef trial_N(config, x):\n    return [ENTROPY]\n"
SAME = "@sw.step\ndef same_N(item):\n    return 0\n"
FOLD = "@sw.pipeline(dynamic={})\ndef fold_N(x):\n    return trial_N(0, x)\n"
# The calls, and more code.
CALLS = {
    "calls": ("[trial_N({'depth': 3}, x) for _ in range(5)]", ""),
    "by-keyword": ("[trial_N(0, x), trial_N(config=0, x=x), trial_N(0, x=x)]", ""),
    "named": ("[trial_N.options(name=f'{name}_N')(0, x) for name in ('left', 'right')]", ""),
    "items": ("trial_N.map([{'depth': 3}] * 5, x=x)", ""),
    "some-items": ("trial_N.map([1, 2, 1], x=x)", ""),
    "growing": ("trial_N.map([0] * (n + 1), x=0)", ""),
    "more-calls": ("[trial_N(0, 0) for _ in range(n + 1)]", ""),
    "files": ("trial_N.map(sw.files(AT('shards_N/*/part.csv')), x=x)", ""),
    "call-and-item": ("[trial_N(0, x), trial_N.map([0], x=x)[0]]", ""),
    "equal-results": ("[trial_N(same_N(each), x) for each in 'ab']", SAME),
    "result-and-constant": ("[trial_N(same_N('a'), x), trial_N(0, x)]", SAME),
    "equal-mapped": ("trial_N.map(same_N.map([1, 2, 3]), x=x)", SAME),
    "folds": ("[fold_N(x), fold_N(x)]", FOLD.format(False)),
    "dynamic": ("[fold_N(x), fold_N(x), trial_N(0, x)]", FOLD.format(True)),
}
ENTROPY = ["random.Random().random()", "int.from_bytes(os.urandom(6))", "uuid.uuid4().hex"]

PARTS = [
    *(
        Part(
            f"repeats.{name}",
            TRIAL + more + COUNT,
            f"draws_N = {calls}\nout_N = count_N(draws_N, x)",
            choices={"ENTROPY": ENTROPY},
            data={f"shards_N/{each}/part.csv": "a,b\n" for each in "ab" if name == "files"},
            is_chain=False,
        )
        for name, (calls, more) in CALLS.items()
    ),
    Part(
        "repeats.commands",
        """
        shell_N = sw.command("od -An -N8 -tx8 /dev/urandom > {out}/{x}.txt", name="shell_N", TAGS)
        @sw.step
        def read_N(folders):
            return [[path.read_text() for path in folder.iterdir()] for folder in folders]
        """,
        "draws_N = read_N(CALLS)\nout_N = count_N(draws_N, x)",
        choices={"CALLS": ["[shell_N(x), shell_N(x)]", "shell_N.map([x, x])"]},
    ).after(COUNT),
    Part(
        "repeats.appending",
        """
        @FOCUS
        def trial_N(x):
            with open("trials_N.rows", "a") as file:
                print(x, file=file)
        """,
        "out_N = gather_N(x, CALLS)",
        choices={"CALLS": ["[trial_N(x) for _ in range(3)]", "trial_N.map([x] * 3)"]},
        reused_in=(),
    ).after(GATHER),
]
