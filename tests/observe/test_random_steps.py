"""Whatever a step does to files, if its footprint allows reuse then running it changes nothing."""

import random
import shutil

import pytest

FILES = ["a", "b", "d/a", "d/b.csv", "d/e/a"]
FOLDERS = ["d", "d/e"]
ACTIONS = [
    "seen.append(Path({file!r}).read_text())",
    "seen.append(os.path.exists({file!r}))",
    "seen.append(os.path.isdir({folder!r}))",
    "seen.append(os.path.getsize({file!r}))",
    "seen.append(sorted(os.listdir({folder!r})))",
    "seen.append(sorted(glob.glob({folder!r} + '/*.csv')))",
    "seen.append(sorted(map(str, Path({folder!r}).rglob('a'))))",
    "Path({file!r}).write_text(str(len(str(seen))))",
    "open({file!r}, 'a').write('x')",
    "os.remove({file!r})",
    "os.replace({file!r}, {other!r})",
    "shutil.copyfile({file!r}, {other!r})",
    "os.makedirs({folder!r}, exist_ok=True)",
    "shutil.rmtree({folder!r})",
]


def random_step(chance):
    lines = ["seen = []"]
    for action in chance.choices(ACTIONS, k=chance.randint(1, 6)):
        file, other = chance.sample(FILES, 2)
        statement = action.format(file=file, other=other, folder=chance.choice(FOLDERS))
        lines.append(f"with contextlib.suppress(OSError):\n    {statement}")
    return "\n".join([*lines, "return seen"])


def disturb(bench, chance):
    path = bench.root / chance.choice(FILES + FOLDERS)
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists() and chance.random() < 0.5:
        path.unlink()
    elif path.name in ("d", "e"):
        path.mkdir(parents=True)
    else:
        bench.write(path, "y" * chance.randint(1, 99))


def outputs(bench, outcome):
    paths = [bench.root / name for name in outcome.footprint.written + outcome.footprint.made]
    return [path.read_text() if path.is_file() else path.exists() for path in paths]


@pytest.mark.parametrize(
    "count",
    [
        8,
        pytest.param(40, marks=pytest.mark.slow),
        pytest.param(300, marks=[pytest.mark.slow, pytest.mark.long]),
    ],
)
def test_reuse_is_never_stale(bench, count):
    reusable = 0
    for seed in range(count):
        chance = random.Random(seed)
        for _ in range(4):
            disturb(bench, chance)
        body = random_step(chance)
        outcome = bench.run(body, "import contextlib, glob, shutil")
        left = outputs(bench, outcome)
        for _ in range(chance.randint(0, 2)):
            disturb(bench, chance)
        if not bench.broken(outcome) and outputs(bench, outcome) == left:
            reusable += 1
            again = bench.run()
            assert (again.value, outputs(bench, outcome)) == (outcome.value, left), (seed, body)
    assert reusable > count // 5
