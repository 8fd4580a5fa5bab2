"""Labels in folder names, and plain paths that steps return."""

from differential.parts.part import GATHER, Part

# Equal names and contents, so that only the folder tells them apart.
DAYS = {f"days_N/day={day}/rows/part.csv": "a,b\n" for day in (1, 2)}
DAY = [
    "re.search(r'day=(\\d)', str(data))[1]",
    "re.findall(r'day=\\d', os.fspath(data))",
    "[each for each in data.path.parts if each.startswith('day=')]",
    "'day=1' in f'{data}'",
    "Path(data).match('day=1/*') or Path(data).match('day=1/*/*')",
    "'day=1' in os.path.realpath(data)",
    "'day=1' in data.path.as_uri().replace('%3D', '=')",
    "'day=1' in subprocess.check_output(['ls', '-d', data], text=True)",
    "[each.name for each in Path(data).parents if 'day=' in each.name]",
]
LABEL = "@FOCUS\ndef label_N(data, x):\n    return tell(x, DAY)\n"
MAKE = """
@sw.step
def make_N(x):
    folder = sw.context().output_dir
    (folder / "rows").mkdir()
    for name in "ab":
        (folder / "rows" / f"{name}.txt").write_text(f"{name}{x}")
    return sw.Dir(folder)
"""
READ = """
@FOCUS
def read_N(paths):
    return tell([(Path(path).name, Path(path).read_text()) for path in paths])
"""
AS = ["Path", "str", "os.fspath", "os.path.realpath"]
IMAGES = {f"images_N/{split}/{label}/0.txt": "pixels" for split in "ab" for label in ("cat", "dog")}
# How a step wraps `paths`, and how the next one gets them out of `held`.
HOLDERS = {
    "keys": ("", "{path: 1 for path in paths}", "held"),
    "set": ("", "set(paths)", "sorted(held)"),
    "records": ("", "[{'file': path, 'label': 0} for path in paths]", "[r['file'] for r in held]"),
    "namespace": ("", "types.SimpleNamespace(files=tuple(paths))", "held.files"),
    "dataset": ("", "Dataset_N(paths)", "[held[0], held[1]]"),
    "partial": ("", "functools.partial(list, paths)", "held()"),
    "pattern": ("", "f'{os.path.dirname(paths[0])}/*.txt'", "sorted(glob.glob(held))"),
    "url": ("", "[f'file://{path}' for path in paths]", "[url[7:] for url in held]"),
    "array": ("numpy", "np.array(paths)", "held.tolist()"),
    "column": ("pandas", "pd.DataFrame({'file': paths, 'label': 0})", "held['file']"),
}
HOLDING = """
class Dataset_N:
    def __init__(self, paths):
        self.samples = [(path, 0) for path in paths]
    def __getitem__(self, place):
        return self.samples[place][0]
@FOCUS
def index_N(folder):
    paths = [AS(path) for path in sorted(folder.rglob("*.txt"))]
    return {}
@FOCUS
def read_N(held):
    return tell([Path(path).read_text() for path in {}])
"""

PARTS = [
    Part(
        "paths.listing",
        LABEL + GATHER,
        "out_N = gather_N(label_N.map(sw.files(AT('days_N/*/rows/part.csv')), x=x))",
        choices={"DAY": DAY},
        data=DAYS,
    ),
    Part(
        "paths.chosen",
        LABEL,
        "out_N = label_N(DATA, 0)",
        choices={
            "DAY": DAY,
            "DATA": [
                "sw.File(AT(f'days_N/day={n}/rows/part.csv'))",
                "sw.Dir(AT(f'days_N/day={n}/rows'))",
            ],
        },
        data=DAYS,
    ),
    Part(
        "paths.nested",
        """
        @FOCUS
        def label_N(config):
            return tell([DAY for data in config["inputs"]])
        """,
        "out_N = label_N({'inputs': [sw.File(AT(f'days_N/day={n}/rows/part.csv'))]})",
        choices={"DAY": DAY},
        data=DAYS,
    ),
    Part(
        "paths.in-result",
        """
        @sw.step
        def make_N(x):
            folder = sw.context().output_dir
            for day in (1, 2):
                (folder / f"day={day}").mkdir()
                (folder / f"day={day}" / "part.csv").write_text("a,b")
            return sw.Dir(folder)
        """,
        "out_N = gather_N(label_N.map(sw.files(make_N(x), include='*/part.csv'), x=0))",
        choices={"DAY": DAY},
    ).after(LABEL + GATHER),
    Part(
        "returned.into-result",
        """
        @FOCUS
        def list_N(folder):
            return [AS(path) for path in sorted(folder.rglob("*.txt"))]
        """,
        "out_N = read_N(list_N(make_N(x)))",
        choices={"AS": AS},
    ).after(MAKE + READ),
    Part(
        "returned.mapped",
        """
        @sw.step
        def list_N(folder):
            return [AS(path) for path in sorted((folder / "rows").iterdir())]
        @FOCUS
        def read_N(path):
            with open(path) as file:
                return file.read()
        """,
        "out_N = gather_N(read_N.map(list_N(make_N(x))))",
        choices={"AS": AS},
    ).after(MAKE + GATHER),
    Part(
        "returned.into-source",
        """
        @FOCUS
        def list_N(folder, x):
            return [AS(path) for path in sorted(folder.iterdir())][x % 2 :]
        """,
        "out_N = read_N(list_N(sw.Dir(AT('texts_N')), x))",
        choices={"AS": AS},
        data={"texts_N/a.txt": "one", "texts_N/b.txt": "two"},
        reused_in=("reused", "return"),
    ).after(READ),
    Part(
        "returned.into-output",
        """
        @FOCUS
        def train_N(x):
            path = sw.context().output_dir / "model.txt"
            path.write_text(f"weights {x}")
            return {"best": AS(path), "epochs": 3}
        """,
        "out_N = read_N([train_N(x)['best']])",
        choices={"AS": AS},
    ).after(READ),
    Part(
        "returned.handed-on",
        """
        @dataclasses.dataclass
        class Checkpoint_N:
            folder: object
            loss: float
        @sw.step
        def train_N(x):
            folder = sw.context().output_dir
            (folder / "model.txt").write_text(f"weights {x}")
            return Checkpoint_N(AS(folder), 0.5)
        @FOCUS
        def best_N(checkpoints):
            return [AS(os.path.join(checkpoints[-1].folder, "model.txt"))]
        """,
        "out_N = read_N(best_N([train_N(5), train_N(x)]))",
        choices={"AS": AS},
    ).after(READ),
    Part(
        "returned.of-file",
        """
        @sw.step
        def save_N(x):
            path = sw.context().output_dir / "table.csv"
            path.write_text(f"a,{x}")
            return sw.File(path)
        @FOCUS
        def check_N(table):
            return [AS(table)]
        """,
        "out_N = read_N(check_N(save_N(x)))",
        choices={"AS": AS},
    ).after(READ),
    *(
        Part(
            f"returned.in-{name}",
            MAKE + HOLDING.format(wrap, unwrap),
            "out_N = read_N(index_N(make_N(x)))",
            choices={"AS": AS},
            library=library,
        )
        for name, (library, wrap, unwrap) in HOLDERS.items()
    ),
    Part(
        "returned.by-items",
        """
        @FOCUS
        def fold_N(fold, x):
            path = sw.context().output_dir / "model.txt"
            path.write_text(f"{fold} {x}")
            return AS(path)
        """,
        "out_N = read_N(fold_N.map([0, 1, 0], x=x))",
        choices={"AS": AS},
    ).after(READ),
    Part(
        "returned.to-others",
        """
        @FOCUS
        def train_N(x):
            path = sw.context().output_dir / "model.txt"
            path.write_text(f"weights {x}")
            return AS(path)
        copy_N = sw.command("cat {path} > {out}/copy.txt", name="copy_N", TAGS)
        @sw.step
        def inside_N(folder):
            return [folder / "copy.txt"]
        @sw.pipeline(dynamic=True)
        def choose_N(path):
            return read_N([path] if Path(path).read_text() else [])
        @sw.pipeline(dynamic=True)
        def wrap_N(path):
            return read_N([sw.File(path)])
        """,
        "out_N = CALL",
        choices={
            "AS": AS,
            "CALL": [
                "read_N(inside_N(copy_N(train_N(x))))",
                "choose_N(train_N(x))",
                "wrap_N(train_N(x))",
            ],
        },
        is_chain=False,
    ).after(READ),
    Part(
        "returned.into-project",
        """
        @FOCUS
        def train_N(x):
            path = Path(f"model_N-{x}.txt")
            path.write_text(f"weights {x}")
            return AS(path)
        """,
        "out_N = read_N([train_N(x)])",
        choices={"AS": AS},
        reused_in=("reused",),
    ).after(READ),
    Part(
        "paths.class-folders",
        """
        @FOCUS
        def load_N(root, x):
            return tell(x, sorted(LABELS))
        """,
        "out_N = load_N(sw.Dir(AT(f'images_N/{chr(96 + n)}')), 0)",
        choices={
            "LABELS": [
                "path.parts[-3:-1] for path in root.rglob('*.txt')",
                "folder.split(os.sep)[-2:] for folder, _, names in os.walk(root) if names",
                "path.rsplit('/', 3)[1:] for path in glob.glob(f'{root}/*/*.txt')",
            ]
        },
        data=IMAGES,
    ),
    Part(
        "paths.handed-on",
        """
        @sw.step
        def pick_N(files, place):
            return PICK
        """,
        "out_N = label_N(pick_N(sw.files(AT('days_N/*/rows/part.csv')), n - 1), 0)",
        choices={"DAY": DAY, "PICK": ["files[place]", "sw.File(files[place].path)"]},
        data=DAYS,
    ).after(LABEL),
    Part(
        "paths.in-command",
        """
        shell_N = sw.command("echo {data} | grep -o day=. > {out}/day.txt", name="shell_N", TAGS)
        @sw.step
        def read_N(folder):
            return tell((folder / "day.txt").read_text())
        """,
        "out_N = read_N(shell_N(sw.File(AT(f'days_N/day={n}/rows/part.csv'))))",
        data=DAYS,
    ),
    Part(
        "paths.sidecar",
        """
        @FOCUS
        def label_N(image):
            return tell(Path(image).with_suffix(".csv").read_text())
        """,
        "out_N = label_N(sw.File(AT(f'scans_N/{n}/scan.txt')))",
        data={
            f"scans_N/{each}/scan.{suffix}": text
            for each in "12"
            for suffix, text in {"txt": "pixels", "csv": each}.items()
        },
        names="stayed behind",
        refusal="elsewhere",
    ),
    Part(
        "returned.links",
        """
        @FOCUS
        def split_N(source):
            folder = sw.context().output_dir
            for path in source.rglob("*.txt"):
                (folder / path.name).symlink_to(path)
            return sw.Dir(folder)
        @sw.step
        def list_N(folder):
            return sorted(folder.iterdir())
        """,
        "out_N = read_N(list_N(split_N(SOURCE)))",
        choices={"SOURCE": ["make_N(x)", "sw.Dir(AT('texts_N'))"]},
        data={"texts_N/a.txt": "one"},
    ).after(MAKE + READ),
    Part(
        "returned.extended",
        """
        @FOCUS
        def augment_N(folder):
            (folder / "rows" / "c.txt").write_text("flipped")
            (folder / "rows" / "a.txt").unlink()
            return RESULT
        @sw.step
        def list_N(folder):
            return sorted(Path(folder).rglob("*.txt"))
        """,
        "out_N = read_N(list_N(augment_N(make_N(x))))",
        choices={"RESULT": ["folder", "folder.path", "str(folder)", "sw.Dir(folder.path)"]},
    ).after(MAKE + READ),
    Part(
        "returned.saved-beside",
        """
        @FOCUS
        def convert_N(folder):
            path = folder / "rows" / "all.txt"
            path.write_text("merged")
            return AS(path)
        """,
        "out_N = read_N([convert_N(make_N(x))])",
        choices={"AS": [*AS, "sw.File"]},
    ).after(MAKE + READ),
    Part(
        "paths.written-first",
        """
        @sw.step
        def save_N(x):
            shutil.rmtree("shards_N", ignore_errors=True)
            os.mkdir("shards_N")
            Path("shards_N/first.txt").write_text(str(x))
            Path(f"shards_N/{x}.txt").write_text("row")
            return sw.File("shards_N/first.txt")
        """,
        "saved_N = save_N(x)\nout_N = read_N.options(after=[saved_N])(PATHS)",
        choices={
            "PATHS": ["[saved_N]", "[sw.File('shards_N/first.txt')]", "sw.files('shards_N/*')"]
        },
        claims=("folder",),
        reused_in=(),
        is_steady=False,
    ).after(READ),
]
