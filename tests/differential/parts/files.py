"""Steps that make, delete, rename, truncate and append to files of the project."""

from textwrap import dedent, indent

from differential.parts.part import IF_UNTOUCHED, Part

RAW = {f"raw_N/{number}.txt": f"row {number}\n" for number in range(4)}
LOOK = """
@sw.step
def look_N():
    paths = sorted(Path("out_N").rglob("*"))
    return tell({str(path): path.is_file() and path.read_text("latin-1") for path in paths})
"""


def effect(name, source, files=None, reused_in=(), library="", **choices):
    """Make a part of a step that changes the folder `out_N`, and one that reads all of that."""
    return Part(
        f"files.{name}",
        f"@FOCUS\ndef work_N(x):\n{indent(dedent(source).strip(), '    ')}\n{LOOK}",
        "out_N = look_N.options(after=[work_N(x)])()",
        choices=choices,
        files={"out_N/README": "Kept.\n"} if files is None else files,
        reused_in=reused_in,
        library=library,
    )


PARTS = [
    effect("made", "Path('out_N/model.txt').write_text(str(x))", reused_in=IF_UNTOUCHED),
    effect("named", "Path(f'out_N/model-{x}.txt').write_text('m')", reused_in=IF_UNTOUCHED),
    effect(
        "split",
        """
        shutil.rmtree("out_N", ignore_errors=True)
        for number, name in enumerate(sorted(os.listdir("raw_N"))):
            part = "val" if number == x % 4 else "train"
            os.makedirs(f"out_N/{part}", exist_ok=True)
            shutil.copy(f"raw_N/{name}", f"out_N/{part}/{name}")
        """,
        RAW,
    ),
    effect(
        "cleared",
        """
        for path in glob.glob("out_N/*.ckpt"):
            os.remove(path)
        Path(f"out_N/epoch-{x}.ckpt").write_text("weights")
        """,
    ),
    effect(
        "deleted",
        """
        Path(f"out_N/{x % 2}.flag").write_text("on")
        DELETE
        """,
        {"out_N/0.flag": "old", "out_N/1.flag": "old"},
        DELETE=[
            "Path(f'out_N/{1 - x % 2}.flag').unlink(missing_ok=True)",
            "subprocess.run(['rm', '-f', f'out_N/{1 - x % 2}.flag'], check=True)",
        ],
    ),
    effect(
        "deleted-only",
        "DELETE",
        {"out_N/stale/cache.txt": "old", "out_N/README": "Kept.\n"},
        DELETE=[
            "Path('out_N/stale/cache.txt').unlink(missing_ok=True)",
            "shutil.rmtree('out_N/stale', ignore_errors=True)",
        ],
    ),
    effect(
        "replaced",
        """
        Path("out_N/model.tmp").write_text(str(x))
        MOVE("out_N/model.tmp", "out_N/model.txt")
        """,
        reused_in=IF_UNTOUCHED,
        MOVE=["os.replace", "shutil.move"],
    ),
    effect(
        "rotated",
        """
        with contextlib.suppress(FileNotFoundError):
            os.rename("out_N/last.txt", "out_N/previous.txt")
        Path("out_N/last.txt").write_text(str(x))
        """,
    ),
    effect(
        "consumed",
        """
        os.makedirs("out_N/done", exist_ok=True)
        for name in sorted(os.listdir("out_N/inbox"))[:1]:
            os.rename(f"out_N/inbox/{name}", f"out_N/done/{name}")
        """,
        {f"out_N/inbox/{name}.txt": name for name in "abc"},
    ),
    effect(
        "renamed-folder",
        """
        os.makedirs("staging_N")
        Path(f"staging_N/{x}.txt").write_text("new")
        shutil.rmtree("out_N", ignore_errors=True)
        os.rename("staging_N", "out_N")
        """,
    ),
    effect(
        "truncated",
        "TRUNCATE",
        {"out_N/rows.txt": "0123456789"},
        TRUNCATE=[
            "open('out_N/rows.txt', 'w').close()",
            "os.truncate('out_N/rows.txt', 3 + x % 4)",
            "with open('out_N/rows.txt', 'r+') as file:\n    file.truncate(3 + x % 4)",
        ],
    ),
    effect(
        "patched",
        """
        with open("out_N/rows.txt", "r+") as file:
            file.seek(x % 8)
            file.write("#")
        """,
        {"out_N/rows.txt": "0123456789"},
    ),
    effect(
        "appended",
        "APPEND",
        {"out_N/old.csv": "x\n"},
        APPEND=[
            "with open('out_N/NAME', 'a') as file:\n    print(x, file=file)",
            "subprocess.run(f'echo {x} >> out_N/NAME', shell=True, check=True)",
        ],
        NAME=["old.csv", "new.csv"],
    ),
    effect(
        "header-once",
        """
        is_new = not os.path.exists("out_N/scores.csv")
        with open("out_N/scores.csv", "a") as file:
            file.write("score\\n" * is_new + f"{x}\\n")
        """,
    ),
    effect("folders", "os.makedirs(f'out_N/runs/{x}', exist_ok=True)"),
    effect(
        "linked",
        """
        Path(f"out_N/model-{x}.txt").write_text(str(x))
        Path("out_N/latest").unlink(missing_ok=True)
        os.symlink(f"model-{x}.txt", "out_N/latest")
        """,
    ),
    effect(
        "last-two",
        """
        Path(f"out_N/{x:03}.ckpt").write_text("weights")
        for path in sorted(Path("out_N").glob("*.ckpt"))[:-2]:
            path.unlink()
        """,
        {"out_N/000.ckpt": "old", "out_N/0.ckpt": "older"},
    ),
    effect(
        "numbered",
        """
        folder = Path(f"out_N/version-{len(os.listdir('out_N'))}")
        folder.mkdir()
        (folder / "score.txt").write_text(str(x))
        """,
    ),
    effect(
        "if-missing",
        """
        if not os.path.exists("out_N/features.txt"):
            Path("out_N/features.txt").write_text(str(x))
        """,
    ),
    effect(
        "exclusive",
        """
        with contextlib.suppress(FileExistsError), open("out_N/first.txt", "x") as file:
            print(x, file=file)
        """,
    ),
    effect(
        "best-so-far",
        """
        best = Path("out_N/best.txt")
        best.write_text(str(max(x, int(best.read_text()[:3]))))
        """,
        {"out_N/best.txt": "0"},
    ),
    effect("copied", "shutil.copytree('raw_N', f'out_N/{x % 2}', dirs_exist_ok=True)", RAW),
    effect(
        "unpacked",
        """
        with tempfile.TemporaryDirectory() as folder:
            archive = shutil.make_archive(f"{folder}/raw", "FORMAT", "raw_N")
            shutil.unpack_archive(archive, f"out_N/{x % 2}")
        """,
        RAW,
        FORMAT=["zip", "tar"],
    ),
    effect(
        "from-temporary",
        """
        with tempfile.NamedTemporaryFile("w", dir=FOLDER, delete=False) as file:
            print(x, file=file)
        shutil.move(file.name, "out_N/model.txt")
        """,
        FOLDER=["None", "'out_N'"],
    ),
    effect(
        "link-farm",
        """
        shutil.rmtree("out_N", ignore_errors=True)
        os.mkdir("out_N")
        LINK
        """,
        RAW,
        LINK=[
            "os.link(f'raw_N/{x % 4}.txt', f'out_N/{x % 4}.data')",
            "os.symlink(f'../raw_N/{x % 4}.txt', f'out_N/{x % 4}.data')",
        ],
    ),
    effect("touched", "Path(f'out_N/{x % 2}.done').touch()"),
    effect(
        "executable",
        "Path('out_N/serve.sh').write_text(f'echo {x}')\nos.chmod('out_N/serve.sh', 0o755)",
        reused_in=IF_UNTOUCHED,
    ),
    effect(
        "file-or-folder",
        """
        path = Path("out_N/model")
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        path.mkdir() if x % 2 else path.write_text("one file")
        """,
    ),
    effect(
        "by-shell",
        """
        script = f"rm -rf out_N/split; mkdir out_N/split; cp raw_N/{x % 4}.txt out_N/split"
        subprocess.run(script, shell=True, check=True)
        """,
        RAW | {"out_N/README": "Kept.\n"},
    ),
    effect(
        "database",
        """
        with contextlib.closing(sqlite3.connect("out_N/runs.db")) as database, database:
            database.execute("create table if not exists runs(x)")
            database.execute("insert into runs values (?)", [x])
        """,
    ),
    effect(
        "saved-array",
        "np.save('out_N/features', np.arange(3) + x)",
        reused_in=IF_UNTOUCHED,
        library="numpy",
    ),
    effect(
        "mapped-array",
        "array = np.memmap('out_N/rows.bin', 'uint8', 'r+')\narray[x % 8] += 1\narray.flush()",
        {"out_N/rows.bin": "0123456789"},
        library="numpy",
    ),
    effect(
        "table",
        "pd.DataFrame({'x': [x]}).SAVE",
        library="pandas",
        SAVE=[
            "to_csv('out_N/scores.csv', mode='a', header=False)",
            "to_parquet('out_N/scores.parquet')",
            "assign(y=1).to_parquet('out_N/by', partition_cols=['x'], basename_template='{i}',"
            " existing_data_behavior='delete_matching')",
        ],
    ),
    Part(
        "files.by-body",
        "@FOCUS\ndef train_N(x):\n    return tell(x, Path('config_N.txt').read_text())",
        "Path('config_N.txt').write_text(str(n))\nout_N = train_N(x)",
    ),
    Part(
        "files.cleared-by-step",
        """
        @sw.step
        def clear_N():
            shutil.rmtree("out_N", ignore_errors=True)
            os.mkdir("out_N")
        @FOCUS
        def save_N(x, cleared):
            Path(f"out_N/{x}.txt").write_text("weights")
        """,
        "out_N = look_N.options(after=[save_N(x, clear_N())])()",
        reused_in=(),
        is_steady=False,
    ).after(LOOK),
    Part(
        "files.started-and-extended",
        """
        @sw.step
        def start_N():
            Path("out_N/scores.csv").write_text("score\\n")
        @FOCUS
        def add_N(x):
            with open("out_N/scores.csv", "a") as file:
                print(x, file=file)
        """,
        "out_N = look_N.options(after=[add_N.options(after=[start_N()])(x)])()",
        files={"out_N/README": "Kept.\n"},
        is_steady=False,
        reused_in=(),
    ).after(LOOK),
    Part(
        "files.made-and-removed",
        """
        @sw.step
        def unpack_N(x):
            Path("out_N/big.txt").write_text(str(x))
            return "out_N/big.txt"
        @FOCUS
        def shrink_N(path):
            Path("out_N/small.txt").write_text(Path(path).read_text()[:2])
            os.remove(path)
        """,
        "out_N = look_N.options(after=[shrink_N(unpack_N(x))])()",
        files={"out_N/README": "Kept.\n"},
        is_steady=False,
        reused_in=(),
    ).after(LOOK),
    Part(
        "files.by-items",
        """
        @FOCUS
        def save_N(name, x):
            Path(f"out_N/{name}.txt").write_text(str(x))
        """,
        "out_N = look_N.options(after=[save_N.map(['a', 'b'], x=x)])()",
        files={"out_N/README": "Kept.\n"},
        reused_in=IF_UNTOUCHED,
    ).after(LOOK),
]
