"""State that the import, the body or the main guard sets, and changes of the working folder."""

from differential.parts.part import GATHER, IF_UNTOUCHED, Part

CONFIGURE = "VALUE_N = None\ndef configure_N(value):\n    global VALUE_N\n    VALUE_N = value"
# The definition, the statement that sets it from `n`, and what a step sees.
STATES = {
    "dict": ("CONFIG_N = {'rate': 0}", "CONFIG_N['rate'] = n", "CONFIG_N['rate']"),
    "nested": ("CONFIG_N = {'a': {'b': []}}", "CONFIG_N['a']['b'].append(n)", "CONFIG_N"),
    "alias": ("CONFIG_N = {'a': {}}\nINNER_N = CONFIG_N['a']", "CONFIG_N['a'][0] = n", "INNER_N"),
    "removed": ("COLUMNS_N = {1: 'a', 2: 'b'}", "del COLUMNS_N[n]", "COLUMNS_N"),
    "class": ("class Config_N:\n    rate = 0", "Config_N.rate = n", "Config_N.rate"),
    "inherited": (
        "class Base_N:\n    pass\nclass Config_N(Base_N):\n    pass",
        "Base_N.rate = n",
        "Config_N().rate",
    ),
    "instance": (
        "@dataclasses.dataclass(slots=True)\nclass Args_N:\n    rate: int = 0\nCFG_N = Args_N()",
        "CFG_N.rate = n",
        "CFG_N.rate",
    ),
    "parser": (
        "INI_N = configparser.ConfigParser()",
        "INI_N.read_dict({'train': {'rate': n}})",
        "INI_N['train']['rate']",
    ),
    "rebound": (CONFIGURE, "configure_N(n)", "VALUE_N"),
    "lambda": (CONFIGURE, "configure_N(lambda step: step * n)", "VALUE_N(3)"),
    "partial": (CONFIGURE, "configure_N(functools.partial(pow, exp=n))", "VALUE_N(3)"),
    "enum": (
        f"{CONFIGURE}\nclass Mode_N(enum.Enum):\n    FAST = 1\n    FULL = 2",
        "configure_N(Mode_N(n))",
        "VALUE_N is Mode_N.FAST",
    ),
    "sentinel": (
        f"{CONFIGURE}\nAUTO_N = object()",
        "configure_N([AUTO_N, n])",
        "VALUE_N[0] is AUTO_N, VALUE_N[1]",
    ),
    "with-lock": (
        "class Meter_N:\n    def __init__(self):\n        self.lock = threading.Lock()\n"
        "METER_N = Meter_N()",
        "METER_N.window = n",
        "METER_N.window",
    ),
    "module": ("import settings_N", "settings_N.rate = n", "settings_N.rate"),
    "lazy-module": (
        "def settings_of_N():\n    import settings_N\n    return settings_N",
        "settings_of_N().rate = n",
        "settings_of_N().rate",
    ),
    "closure": (
        "def holder_N():\n    held = []\n    return held.append, lambda: list(held)\n"
        "put_N, get_N = holder_N()",
        "put_N(n)",
        "get_N()",
    ),
    "nonlocal": (
        "def holder_N(held=0):\n    def put(value):\n        nonlocal held\n        held = value\n"
        "    return put, lambda: held\nput_N, get_N = holder_N()",
        "put_N(n)",
        "get_N()",
    ),
    "attribute": ("def loss_N():\n    return loss_N.weight", "loss_N.weight = n", "loss_N()"),
    "cached": (
        f"{CONFIGURE}\n@functools.cache\ndef load_N():\n    return VALUE_N",
        "configure_N(n)\nload_N()\nconfigure_N(0)",
        "load_N()",
    ),
    "registry": (
        "LOSSES_N = {'loss': abs}\ndef square_N(v):\n    return v * v\n"
        "def cube_N(v):\n    return v**3",
        "LOSSES_N['loss'] = square_N if n == 1 else cube_N",
        "LOSSES_N['loss'](-3)",
    ),
    "method": (
        "class Net_N:\n    def act(self):\n        return 0\ndef relu_N(self):\n    return 1",
        "Net_N.act = relu_N",
        "Net_N().act()",
    ),
    "context": ("RATE_N = contextvars.ContextVar('rate')", "RATE_N.set(n)", "RATE_N.get(0)"),
    "thread-local": ("LOCAL_N = threading.local()", "LOCAL_N.rate = n", "vars(LOCAL_N)"),
    "variable": ("", "os.environ['MODE_N'] = str(n)", "os.environ.get('MODE_N')"),
    "unset": ("os.environ['MODE_N'] = 'a'", "del os.environ['MODE_N']", "os.getenv('MODE_N')"),
    "import-path": (
        "def plugin_N():\n    import extra_N\n    return extra_N.rate",
        "sys.path.insert(0, os.path.abspath('plugins_N'))",
        "plugin_N()",
    ),
    "connection": (
        CONFIGURE,
        "configure_N([sqlite3.connect(':memory:'), n])",
        "VALUE_N[0].execute('select ?', VALUE_N[1:]).fetchall()",
    ),
    "decimal": ("", "decimal.getcontext().prec = 3 + n", "str(decimal.Decimal(1) / 3)"),
    "recursion": ("", "sys.setrecursionlimit(2000)", "sys.getrecursionlimit()"),
    "csv": ("", "csv.field_size_limit(10**6 + n)", "csv.field_size_limit()"),
    "warnings": (
        "def is_error_N():\n    try:\n        warnings.warn('odd_N')\n    except UserWarning:\n"
        "        return True",
        "warnings.filterwarnings('error' if n == 1 else 'ignore', 'odd_N')",
        "is_error_N()",
    ),
    "zone": ("", "os.environ['TZ'] = f'X-{n}'\ntime.tzset()", "os.getenv('TZ'), time.ctime(0)"),
    "numpy": ("", "np.set_printoptions(precision=2 + n)", "str(np.array([1 / 3]))"),
    "numpy-errors": ("", "np.seterr(over='raise' if n == 1 else 'ignore')", "np.geterr()['over']"),
    "numpy-array": ("MEANS_N = np.zeros(2)", "MEANS_N[1] = n", "MEANS_N.tolist()"),
    "pandas": ("", "pd.set_option('display.precision', 1 + n)", "str(pd.Series([1 / 3]))"),
    "pandas-parquet": (
        CONFIGURE,
        "configure_N(pd.read_parquet(io.BytesIO(pd.DataFrame({'a': [n]}).to_parquet())))",
        "VALUE_N.to_csv()",
    ),
    "pandas-duckdb": (
        CONFIGURE,
        "configure_N(duckdb.sql(f'select {n} as a').df())",
        "VALUE_N.to_csv()",
    ),
    "sklearn": ("", "sklearn.set_config(assume_finite=n == 1)", "sklearn.get_config()"),
    "torch": (
        "",
        "torch.set_default_dtype(torch.float64 if n == 1 else torch.float16)",
        "str(torch.ones(1).dtype)",
    ),
    "torch-gradients": ("", "torch.set_grad_enabled(n == 2)", "torch.is_grad_enabled()"),
}
LIBRARIES = ("numpy", "pandas", "sklearn", "torch")
LOOK = "\n@FOCUS\ndef look_N(x):\n    return tell(x, {})\n"
# Values that differ each time a module is imported, and that all steps of a script share.
ONCE = {
    "run-name": "uuid.uuid4().hex",
    "stamp": "time.time_ns()",
    "vocabulary": "list({f'word-{each}' for each in range(20)})",
    "weights": "random.Random().random()",
}
READ = """
@FOCUS
def read_N(x):
    Path("seen_N.txt").write_text(str(x))
    return tell(x, Path("config_N.txt").read_text(), os.path.basename(os.getcwd()))
"""
CHDIR = ["os.chdir('work')", "os.chdir(Path(__file__).parent / 'work')"]
MOVES = {
    "choices": {"CHDIR": CHDIR},
    "files": {"config_N.txt": "of the working folder"},
    "data": {"config_N.txt": "of the root"},
    "reused_in": IF_UNTOUCHED,
    "claims": ("folder",),
    "folder": "work",
    "stays": True,
}


def states():
    for name, (code, change, look) in STATES.items():
        library = name.partition("-")[0]
        fields = {
            "claims": (f"{name} state", *["folder"] * (name == "import-path")),
            "library": library * (library in LIBRARIES),
            "modules": {"settings_N": "rate = 0"} if "module" in name else {},
            "files": {"plugins_N/extra_N.py": "rate = 4"} if name == "import-path" else {},
            "refusal": "elsewhere" * (name == "connection"),
            "gaps": ("job",) * (name == "cached"),
        }
        if name in ("torch", "torch-gradients"):  # these would change what other parts compute
            fields["claims"] = ("torch", "models")
        code += LOOK.format(look)
        yield Part(f"body.{name}", code, f"{change}\nout_N = look_N(x)", **fields)
        yield Part(f"guard.{name}", code, "out_N = look_N(x)", guard=change, **fields)


PARTS = [
    *states(),
    Part(
        "body.between-calls",
        "CONFIG_N = {'rate': 0}" + LOOK.format("CONFIG_N['rate']") + GATHER,
        """
        results_N = []
        for rate_N in (n, 5):
            CONFIG_N["rate"] = rate_N
            results_N.append(look_N(x))
        out_N = gather_N(results_N)
        """,
        names="CONFIG_N",
        refusal="may",
    ),
    Part(
        "body.after-call",
        "CONFIG_N = {'rate': 0}" + LOOK.format("CONFIG_N['rate']"),
        "CONFIG_N['rate'] = n\nout_N = look_N(x)\nCONFIG_N.clear()",
        names="CONFIG_N",
        refusal="may",
    ),
    Part(
        "body.local-step",
        "",
        """
        config_N = {"rate": n}
        @sw.step
        def look_N(x):
            return tell(x, config_N)
        out_N = look_N(x)
        """,
    ),
    Part(
        "guard.new-global",
        LOOK.format("ARGS_N.rate"),
        "out_N = look_N(x)",
        guard="ARGS_N = argparse.Namespace(rate=n)",
        stays=True,
    ),
    Part(
        "guard.definitions",
        LOOK.format("Net_N().act(), halve_N(n)"),
        "out_N = look_N(x)",
        guard="""
        from statistics import median as median_N
        class Net_N:
            def act(self):
                return median_N([0, n])
        def halve_N(value):
            return value / 2
        """,
        stays=True,
    ),
    *(
        Part(
            f"imports.{name}",
            f"ONCE_N = {value}\n@FOCUS\ndef train_N(x):\n    return ONCE_N\n"
            "@sw.step\ndef check_N(seen, x):\n    return tell(x, seen == ONCE_N)",
            "out_N = check_N(train_N(x), x)",
            reused_in=(),
            is_steady=False,
            gaps=("job",) * (name != "vocabulary"),
        )
        for name, value in ONCE.items()
    ),
    *(
        Part(
            f"imports.{name}",
            f"""
            SET_UP
            @sw.step
            def train_N(x):
                with open("out_N/scores.csv", "{mode}") as file:
                    print(x, file=file)
            @FOCUS
            def look_N(trained):
                return tell(Path("out_N/scores.csv").read_text())
            """,
            "out_N = look_N(train_N(x))",
            choices={"SET_UP": [set_up]},
            files={"out_N/old.csv": "old"},
            reused_in=(),
            is_steady=False,
        )
        for name, (set_up, mode) in {
            "cleared-folder": ("shutil.rmtree('out_N')\nos.mkdir('out_N')", "w"),
            "removed-file": ("Path('out_N/scores.csv').unlink(missing_ok=True)", "a"),
            "header": ("Path('out_N/scores.csv').write_text('score,')", "a"),
            "started": ("with open('out_N/runs.txt', 'a') as file:\n    file.write('+')", "w"),
        }.items()
    ),
    Part(
        "imports.read",
        "RATE_N = Path('rate_N.txt').read_text()" + LOOK.format("RATE_N"),
        "out_N = look_N(x)",
        files={"rate_N.txt": "0.1"},
    ),
    Part("chdir.import", f"CHDIR\n{READ}", "out_N = read_N(x)", **MOVES),
    Part("chdir.body", READ, "CHDIR\nout_N = read_N(x)", **MOVES),
    Part("chdir.guard", READ, "out_N = read_N(x)", guard="CHDIR", **MOVES),
    Part(
        "chdir.step",
        """
        @FOCUS
        def read_N(x):
            with contextlib.chdir("inner_N"):
                Path("seen_N.txt").write_text(str(x))
                return tell(x, Path("config_N.txt").read_text())
        """,
        "out_N = read_N(x)",
        files={"config_N.txt": "outer", "inner_N/config_N.txt": "inner"},
        reused_in=IF_UNTOUCHED,
    ),
    *(
        Part(
            f"body.within-{name}",
            LOOK.format(look) + GATHER,
            f"with {manager}:\n    first_N = look_N(x)\nout_N = gather_N(first_N, look_N(x))",
            claims=(f"{name} state", *["torch", "models"] * (name == "torch")),
            library=name * (name in LIBRARIES),
        )
        for name, (manager, look) in {
            "decimal": ("decimal.localcontext(prec=3 + n)", "str(decimal.Decimal(1) / 3)"),
            "numpy": ("np.printoptions(precision=2 + n)", "str(np.array([1 / 3]))"),
            "torch": ("torch.no_grad()", "torch.is_grad_enabled()"),
        }.items()
    ),
    Part(
        "body.patched-library",
        LOOK.format("colorsys.ONE_THIRD"),
        "colorsys.ONE_THIRD = n\nout_N = look_N(x)",
        claims=("colorsys",),
        stays=True,
    ),
    Part(
        "body.log-level",
        "LOG_N = logging.getLogger('train_N')" + LOOK.format("LOG_N.isEnabledFor(logging.DEBUG)"),
        "LOG_N.setLevel(logging.DEBUG)\nout_N = look_N(x)",
    ),
]
