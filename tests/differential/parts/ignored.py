"""Steps that look at files which a job's copy of the project leaves behind."""

from differential.parts.part import Part

ROWS = {f"data_N/{name}.csv": f"{number}\n" for number, name in enumerate(["a", "b", "deep/c"])}
LOOKS = {
    "glob": "sorted(glob.glob('data_N/*.csv'))",
    "deep-glob": "sorted(glob.glob('**/data_N/**/*.csv', recursive=True))",
    "listdir": "sorted(os.listdir('data_N'))",
    "rglob": "sorted(path.name for path in Path('data_N').rglob('*.csv'))",
    "walk": "sum(len(names) for _, _, names in os.walk('data_N'))",
    "exists": "os.path.exists('data_N/a.csv')",
    "is-file": "Path('data_N/deep/c.csv').is_file()",
    "open": "Path('data_N/a.csv').read_text()",
    "default": "read_or_default_N('data_N/a.csv')",
    "parser": "ini_N()",
    "beside-code": "sorted(os.listdir(os.path.join(os.getcwd(), 'data_N')))",
    "program": "subprocess.run('cat data_N/*.csv', shell=True, stdout=-1, text=True).stdout",
    "numpy": "np.loadtxt('data_N/a.csv').tolist()",
    "pandas": "pd.read_csv('data_N/a.csv', header=None).to_csv()",
}
HELPERS = {
    "default": """
def read_or_default_N(path):
    try:
        return Path(path).read_text()
    except FileNotFoundError:
        return "default"
""",
    "parser": """
def ini_N():
    parser = configparser.ConfigParser(allow_no_value=True)
    parser.read("data_N/local.ini")
    return parser.sections()
""",
}
STEP = "@FOCUS\ndef load_N(x):\n    return tell(x, {})\n"

PARTS = [
    *(
        Part(
            f"ignored.{name}-{variant}",
            HELPERS.get(name, "") + code,
            "out_N = load_N(x)",
            choices={"IGNORED": ["data_N/", "**/data_N/**/*.*"]},
            files=ROWS | {"data_N/local.ini": "[local]\n"},
            ignored="IGNORED",
            library=name * (name in ("numpy", "pandas")),
            # The whole project is listed, and the other parts change it.
            reused_in=() if name == "deep-glob" else Part.reused_in,
            claims=("folder",) * (variant == "import"),
        )
        for name, look in LOOKS.items()
        for variant, code in {
            "step": STEP.format(look),
            "import": f"FOUND_N = {look}\n{STEP.format('FOUND_N')}",
        }.items()
    ),
    Part(
        "ignored.written",
        """
        @sw.step
        def prepare_N(x):
            os.makedirs("data_N", exist_ok=True)
            Path("data_N/a.csv").write_text(str(x))
        @FOCUS
        def load_N(prepared):
            return tell([path.read_text() for path in sorted(Path("data_N").glob("*.csv"))])
        """,
        "out_N = load_N(prepare_N(x))",
        ignored="data_N/",
        reused_in=(),
    ),
]
