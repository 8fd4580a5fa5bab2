"""Files and log handlers that are opened at import, and work that outlasts a step's function.

The lines of a `.log` or `.rows` file may come in any order, so unordered steps can share one.
"""

from dataclasses import replace
from textwrap import indent

from differential.parts.part import GATHER, IF_UNTOUCHED, Part

# How it is opened, and how `line` is written to it.
WRITERS = {
    "file": ("OUT_N = open('rows_N.EXT', 'MODE')", "print(line, file=OUT_N)"),
    "flushed": ("OUT_N = open('rows_N.EXT', 'MODE')", "print(line, file=OUT_N, flush=True)"),
    "header": (
        "OUT_N = open('rows_N.EXT', 'MODE')\nprint('header', file=OUT_N, flush=FLUSH)",
        "print(line, file=OUT_N)",
    ),
    "csv": (
        "FILE_N = open('rows_N.EXT', 'MODE', newline='')\nOUT_N = csv.writer(FILE_N)\n"
        "atexit.register(FILE_N.close)",
        "OUT_N.writerow([line, 0.5])",
    ),
    "handler": (
        "LOG_N = logging.getLogger('train_N')\nLOG_N.propagate = False\n"
        "LOG_N.addHandler(logging.FileHandler('rows_N.EXT', 'MODE', delay=FLUSH))",
        "LOG_N.warning(line)",
    ),
    "basic-config": (
        "logging.basicConfig(filename='rows_N.EXT', filemode='MODE', level=logging.INFO)\n"
        "logging.info('started')",
        "logging.info(line)",
    ),
    "rotating": (
        "import logging.handlers\nLOG_N = logging.getLogger('train_N')\nLOG_N.propagate = False\n"
        "LOG_N.addHandler(logging.handlers.RotatingFileHandler('rows_N.EXT', 'MODE'))",
        "LOG_N.warning(line)",
    ),
    "queue": (
        "import logging.handlers, queue\nLOG_N = logging.getLogger('train_N')\n"
        "LOG_N.propagate = False\nLINES_N = queue.Queue()\n"
        "LOG_N.addHandler(logging.handlers.QueueHandler(LINES_N))\n"
        "FILE_N = logging.FileHandler('rows_N.EXT', 'MODE')\n"
        "LISTENER_N = logging.handlers.QueueListener(LINES_N, FILE_N)\n"
        "LISTENER_N.start()\natexit.register(LISTENER_N.stop)",
        "LOG_N.warning(line)",
    ),
    "reopened": (
        "open('rows_N.EXT', 'MODE').close()",
        "with open('rows_N.EXT', 'a') as file:\n        print(line, file=file)",
    ),
    "binary": ("OUT_N = Path('rows_N.EXT').open('MODEb')", "OUT_N.write(line.encode() + b'\\n')"),
    "in-object": (
        "class Tracker_N:\n    def __init__(self):\n"
        "        self.file = open('rows_N.EXT', 'MODE')\n"
        "        self.table = csv.DictWriter(self.file, ['line'])\n"
        "        self.table.writeheader()\nOUT_N = Tracker_N()\natexit.register(OUT_N.file.close)",
        "OUT_N.table.writerow({'line': line})",
    ),
    "lzma": (
        "OUT_N = lzma.open('rows_N.EXT.xz', 'MODEt', preset=0)\natexit.register(OUT_N.close)",
        "print(line, file=OUT_N)",
    ),
    "gzip": (
        "OUT_N = gzip.open('rows_N.EXT.gz', 'MODEt')\natexit.register(OUT_N.close)",
        "print(line, file=OUT_N)",
    ),
}
STEPS = """
def write_N(line):
    {}
@FOCUS
def train_N(item, x):
    write_N(f"trained {{item}} on {{x}}")
    return x
@sw.step
def report_N(trained):
    write_N("reported")
    return tell(trained)
"""
CALLS = {
    "chain": ("txt", "out_N = report_N(train_N('a', x))"),
    "map": ("log", "out_N = report_N(train_N.map(['a', 'b'], x=x))"),
    "body": ("log", "write_N('began')\nout_N = report_N(train_N('a', x))"),
}
SAVE = """
def save_N(path, x):
    with open(path, "w") as file:
        for number in range(3):
            time.sleep(0.02)
            print(x, number, file=file, flush=True)
"""


def opened_at_import():
    for name, (opening, write) in WRITERS.items():
        for shape, (extension, body) in CALLS.items():
            for mode in "wa":
                # A reused step doesn't add its lines to a log that still has them.
                is_kept_log = extension == "log" and (mode == "a" or name == "rotating")
                suffix = "rows" if is_kept_log else extension
                yield Part(
                    f"writers.{name}-{mode}-{shape}",
                    (opening + STEPS.format(write)).replace("MODE", mode).replace("EXT", suffix),
                    body,
                    choices={"FLUSH": ["True", "False"]},
                    claims=("root logger",) if name == "basic-config" else (),
                    reused_in=(),
                    # Several processes can't add to one compressed stream.
                    refusal="may" * (name in ("gzip", "lzma")),
                    names="rows_N|OUT_N",
                    is_steady=False,
                )


def opened_later():
    """Yield parts whose writers are opened by the body or under the main guard."""
    for name in ("header", "handler", "basic-config"):
        opening, write = WRITERS[name]
        opening = indent(opening.replace("EXT", "txt"), "    ")
        for place in ("body", "guard"):
            yield Part(
                f"writers.{name}-in-{place}",
                f"def start_N():\n    global OUT_N, LOG_N\n{opening}{STEPS.format(write)}",
                "start_N()\n" * (place == "body") + CALLS["chain"][1],
                guard="start_N()" * (place == "guard"),
                choices={"MODE": ["w", "a"], "FLUSH": ["True", "False"]},
                claims=("root logger",) if name == "basic-config" else (),
                reused_in=(),
                is_steady=False,
                refusal="elsewhere" * (name == "header"),
            )


def unfinished(name, source, top="", reused_in=IF_UNTOUCHED):
    """Make a part of a step that returns before its file is complete."""
    return Part(
        f"endings.{name}",
        f"{SAVE}{top}\n@FOCUS\ndef train_N(x):\n    LEAVE\n    return tell(x)",
        "out_N = train_N(x)",
        choices={"LEAVE": [source]},
        reused_in=reused_in,
    )


PARTS = [
    *opened_at_import(),
    unfinished("thread", "threading.Thread(target=save_N, args=['model_N.txt', x]).start()"),
    unfinished("timer", "threading.Timer(0.05, save_N, ['model_N.txt', x]).start()"),
    unfinished("pool", "ThreadPoolExecutor(1).submit(save_N, 'model_N.txt', x)"),
    unfinished(
        "shared-pool",
        "POOL_N.submit(save_N, 'model_N.txt', x)",
        "POOL_N = ThreadPoolExecutor(1)",
        reused_in=(),
    ),
    unfinished(
        "process",
        "multiprocessing.Process(target=save_N, args=['model_N.txt', x]).start()",
    ),
    unfinished("process-pool", "ProcessPoolExecutor(1).submit(save_N, 'model_N.txt', x)"),
    unfinished(
        "thread-of-thread",
        "later = threading.Thread(target=save_N, args=['model_N.txt', x])\n"
        "threading.Timer(0.03, later.start).start()",
    ),
    unfinished(
        "finalizer",
        "weakref.finalize(Owner_N, save_N, 'model_N.txt', x)",
        "class Owner_N:\n    pass",
    ),
    unfinished(
        "unclosed-compressor",
        "global OPEN_N\nOPEN_N = bz2.open('rows_N.txt.bz2', 'wt')\nprint(x, file=OPEN_N)",
    ),
    unfinished(
        "handler",
        "log = logging.getLogger('own_N')\nlog.propagate = False\n"
        "log.addHandler(logging.FileHandler('rows_N.txt', 'w'))\nlog.warning(x)",
    ),
    replace(
        unfinished(
            "saved-at-exit",
            "ROWS_N.append(x)",
            "ROWS_N = []\natexit.register(lambda: Path('rows_N.txt').write_text(str(ROWS_N)))",
            reused_in=(),
        ),
        copies=True,
        warns=True,
        names="ROWS_N",
    ),
    unfinished("atexit", "atexit.register(save_N, 'model_N.txt', x)"),
    unfinished(
        "compressor",
        "file = gzip.open('rows_N.txt.gz', 'wt')\natexit.register(file.close)\nprint(x, file=file)",
    ),
    unfinished(
        "buffer",
        "OPEN_N.append(open('rows_N.txt', 'w'))\nprint(x, file=OPEN_N[-1])",
        "OPEN_N = []",
    ),
    unfinished(
        "buffered-log",
        "import logging.handlers\nlog = logging.getLogger('buffered_N')\nlog.propagate = False\n"
        "target = logging.FileHandler('rows_N.txt', 'w')\n"
        "log.addHandler(logging.handlers.MemoryHandler(99, target=target))\nlog.warning(x)",
    ),
    unfinished(
        "atexit-of-import",
        "pass",
        "@atexit.register\ndef goodbye_N():\n    with open('exits_N.txt', 'a') as file:\n"
        "        print('ended', file=file)",
    ),
    Part(
        "endings.into-output",
        """
        @FOCUS
        def train_N(x):
            folder = sw.context().output_dir
            threading.Thread(target=save_N, args=[folder / "model.txt", x], name="saver").start()
            return sw.Dir(folder)
        @sw.step
        def load_N(folder):
            return tell((folder / "model.txt").read_text())
        """,
        "out_N = load_N(train_N(x))",
    ).after(SAVE),
    Part(
        "endings.items",
        """
        @FOCUS
        def train_N(name, x):
            LATER
            return x
        """,
        "out_N = gather_N(train_N.map(['a', 'b'], x=x))",
        choices={
            "LATER": [
                "atexit.register(save_N, f'model_N-{name}.txt', x)",
                "threading.Thread(target=save_N, args=[f'model_N-{name}.txt', x]).start()",
            ]
        },
        reused_in=IF_UNTOUCHED,
    ).after(SAVE + GATHER),
    Part(
        "endings.read-next",
        """
        @FOCUS
        def train_N(x):
            threading.Thread(target=save_N, args=["model_N.txt", x], name="saver").start()
        @sw.step
        def load_N(trained):
            return tell(Path("model_N.txt").read_text())
        """,
        "out_N = load_N(train_N(x))",
        reused_in=IF_UNTOUCHED,
    ).after(SAVE),
    *opened_later(),
    Part(
        "writers.database",
        """
        DB_N = sqlite3.connect("runs_N.db")
        DB_N.execute("create table if not exists runs(x)")
        @FOCUS
        def train_N(x):
            with DB_N:
                DB_N.execute("insert into runs values (?)", [x])
        @sw.step
        def report_N(trained):
            return tell(DB_N.execute("select x from runs").fetchall())
        """,
        "out_N = report_N(train_N(x))",
        reused_in=(),
        is_steady=False,
    ),
]
