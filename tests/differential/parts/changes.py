"""Steps that change an argument or a global in place."""

from differential.parts.part import ALWAYS, GATHER, IF_UNTOUCHED, Part

# The library, a value, the ways to change it, and what a later step sees of it.
VALUES = {
    "list": ("", "[0.5, None, x]", ["IT.remove(None)", "IT.append(4)", "IT.reverse()"], "IT"),
    "dict": ("", "{'rows': [x]}", ["IT['mean'] = 2", "IT['rows'].append(1)", "IT.clear()"], "IT"),
    "set": ("", "{-1, x}", ["IT.discard(-1)", "IT.update([-2])"], "sorted(IT)"),
    "counter": ("", "collections.Counter([x])", ["IT[x] += 1", "IT.update('a')"], "str(IT)"),
    "tuple": ("", "([x], 'labels')", ["IT[0].pop()"], "IT"),
    "object": ("", "Scaler_N(x)", ["IT.mean = 2", "IT.seen.append(1)", "IT.fit()"], "vars(IT)"),
    "array": (
        "numpy",
        "np.arange(SIZE, dtype=float) + x",
        ["IT[:] -= 1", "IT[len(IT) // 2] = -1", "np.negative(IT, out=IT)"],
        "IT.sum()",
    ),
    "frame": (
        "pandas",
        "pd.DataFrame({'age': [x, None]})",
        [
            "IT.dropna(inplace=True)",
            "IT['old'] = IT.age > 1",
            "IT.loc[1] = 5",
            "IT.columns = ['a']",
        ],
        "IT.to_csv()",
    ),
    "estimator": (
        "sklearn",
        "__import__('sklearn.dummy').dummy.DummyRegressor(constant=x)",
        ["IT.fit([[0]], [1])", "IT.set_params(quantile=0.5)"],
        "str(vars(IT))",
    ),
    "module": (
        "torch",
        "torch.nn.ParameterList([torch.nn.Parameter(torch.tensor(x * 1.0))])",
        ["IT[0].data += 1", "IT.eval()", "IT.requires_grad_(False)"],
        "IT[0].item(), IT.training, IT[0].requires_grad",
    ),
}
SCALER = """
class Scaler_N:
    def __init__(self, x):
        self.seen = [x]
    def fit(self):
        self.seen[0] = -1
"""
ARGUMENT = """
@sw.step
def load_N(x):
    return VALUE
@FOCUS
def clean_N(table_N, x=0):
    CHANGE
    RETURN
@FOCUS
def use_N(data, *_):
    return tell(LOOK)
"""
GLOBAL = """
STATE_N = VALUE
@FOCUS
def fit_N(x):
    CHANGE
    RETURN
@FOCUS
def use_N(x, *_):
    return tell(x, LOOK)
"""
LOAD = "t_N = load_N(x)\n"
# In each, a later step uses the value that `clean_N` changed.
LATER = {
    "after": f"{LOAD}out_N = use_N.options(after=[clean_N(t_N)])(t_N)",
    "unordered": f"{LOAD}clean_N(t_N)\nout_N = use_N(t_N)",
    "entry": "t_N = wrap_N(x)\nclean_N(t_N['train'])\nout_N = use_N(t_N['train'])",
    "item": f"{LOAD}out_N = use_N(t_N, clean_N.map([t_N]))",
    "for-map": f"{LOAD}clean_N(t_N)\nout_N = use_N.map([t_N])[0]",
    "for-dynamic": f"{LOAD}out_N = choose_N(t_N, clean_N(t_N))",
    "in-dynamic": f"{LOAD}out_N = use_N(t_N, choose_N(t_N))",
    "from-body": "t_N = make_N(n)\nout_N = use_N(t_N, x, clean_N(t_N))",
}
MORE = {
    "entry": "@sw.step\ndef wrap_N(x):\n    return {'train': VALUE}\n",
    "for-dynamic": "@sw.pipeline(dynamic=True)\ndef choose_N(t, _):\n    return use_N(t)\n",
    "in-dynamic": "@sw.pipeline(dynamic=True)\ndef choose_N(t):\n    return clean_N(t)\n",
    "from-body": "def make_N(x):\n    return VALUE\n",
}
# Other places that a step may change: the definition, the change, the look, and the name.
PLACES = {
    "rebound": ("MEAN_N = None", "global MEAN_N\nMEAN_N = x", "MEAN_N", "MEAN_N"),
    "created": ("", "global MEAN_N\nMEAN_N = x", "globals().get('MEAN_N')", "MEAN_N"),
    "class": ("class Stats_N:\n    mean = None", "Stats_N.mean = x", "Stats_N.mean", "Stats_N"),
    "module": ("import stats_N", "stats_N.mean = x", "stats_N.mean", "stats_N"),
    "counter": ("IDS_N = itertools.count()", "next(IDS_N)", "next(IDS_N)", "IDS_N"),
    "default": (
        "def seen_N(rows=[]):\n    return rows",
        "seen_N().append(x)",
        "seen_N()",
        "seen_N|rows",
    ),
    "closure": (
        "def holder_N():\n    held = []\n    return lambda: held\nget_N = holder_N()",
        "get_N().append(x)",
        "get_N()",
        "get_N|held",
    ),
    "variable": ("", "os.environ['MODE_N'] = str(x)", "os.environ.get('MODE_N')", "MODE_N"),
}
SAID = {"copies": True, "warns": True, "is_chain": False}
ONLY = {"copies": True, "refusal": "must", "is_chain": False}


def changed(name, library, value, changes, look):
    def part(variant, code, body, returned, changer="table_N", user="data", **fields):
        choices = {
            "VALUE": [value.replace("x", "7") if changer == "STATE_N" else value],
            "CHANGE": [each.replace("IT", changer) for each in changes],
            "LOOK": [look.replace("IT", user)],
            "RETURN": [returned],
            "SIZE": ["3", "100_000"],
        }
        code = SCALER * (name == "object") + code
        fields |= {"choices": choices, "library": library, "names": changer}
        return Part(f"changes.{variant}-{name}", code, body, **fields)

    yield part("returned", ARGUMENT, "out_N = use_N(clean_N(load_N(x)))", "return table_N")
    for variant, body in LATER.items():
        yield part(variant, ARGUMENT + MORE.get(variant, ""), body, "return 'cleaned'", **SAID)
    yield part("only", ARGUMENT, LATER["after"], "", **ONLY)
    yield part("only-unordered", ARGUMENT, LATER["unordered"], "", **ONLY)
    saves = "Path('cleaned_N.txt').write_text('done')"
    yield part("saves-too", ARGUMENT, LATER["after"], saves, reused_in=IF_UNTOUCHED, **SAID)
    # No later step uses these, so there is nothing to refuse.
    last = f"{LOAD}out_N = use_N(t_N)\nclean_N.options(after=[out_N])(t_N)"
    yield part("last", ARGUMENT, last, "", copies=True, is_chain=False)
    body = "out_N = use_N(x, fit_N(x))"
    yield part("global", GLOBAL, body, "return 'fitted'", "STATE_N", "STATE_N", **SAID)
    yield part("only-global", GLOBAL, body, "", "STATE_N", "STATE_N", **ONLY)


PARTS = [
    *(part for name, fields in VALUES.items() for part in changed(name, *fields)),
    *(
        Part(
            f"globals.{variant}{name}",
            GLOBAL.replace("STATE_N = VALUE", definition),
            "out_N = use_N(x, fit_N(x))",
            choices={"CHANGE": [change], "LOOK": [look], "RETURN": [returned]},
            modules={"stats_N": "mean = None"} if name == "module" else {},
            names=names,
            # A step that calls `globals()` counts its whole module.
            reused_in=() if name == "created" else ALWAYS,
            **fields,
        )
        for name, (definition, change, look, names) in PLACES.items()
        for variant, returned, fields in [("", "return 'fitted'", SAID), ("only-", "", ONLY)]
        # A changed default can't be told from a cache, so it is only named.
        if (variant, name) != ("only-", "default")
    ),
    Part(
        "globals.seed-by-step",
        """
        @FOCUS
        def prepare_N(x):
            random.seed(x)
            return "seeded"
        @sw.step
        def train_N(prepared):
            return tell(random.random() < 1)
        """,
        "out_N = train_N(prepare_N(x))",
        claims=("random",),
        names="random",
        **SAID,
    ),
    Part(
        "globals.memo",
        """
        LOADED_N = {}
        def model_N():
            if "model" not in LOADED_N:
                LOADED_N["model"] = [1, 2]
            return LOADED_N["model"]
        @FOCUS
        def predict_N(x):
            return tell(x, model_N())
        """,
        "out_N = predict_N(predict_N(x)['n'])",
    ),
    Part(
        "globals.by-items",
        """
        SEEN_N = HOLDER
        @FOCUS
        def score_N(item, history):
            SEEN_N.append(item)
            history.append(item)
            return list(SEEN_N), history
        """,
        "out_N = gather_N(x, score_N.map(list(range(8)), history=[n]))",
        choices={"HOLDER": ["[]", "collections.deque()", "array.array('i')"]},
        copies=True,
    ).after(GATHER),
    Part(
        "globals.by-body",
        """
        @FOCUS
        def train_N(config, x):
            return tell(x, config)
        """,
        """
        config_N, results_N = {"model": {"depth": 0}}, []
        for depth_N in (n, 5):
            config_N["model"]["depth"] = depth_N
            results_N.append(train_N(config_N, x))
        out_N = gather_N(results_N)
        """,
    ).after(GATHER),
    Part(
        "globals.pipeline-result",
        """
        @sw.step
        def build_N(x):
            return tell(x)
        @FOCUS
        def train_N(model_N):
            model_N["seen"].append("trained")
        """,
        "out_N = build_N(x)\ntrain_N(out_N)",
        names="model_N",
        refusal="may",
        **SAID,
    ),
    Part(
        "globals.folder-argument",
        """
        @sw.step
        def unpack_N(x):
            (sw.context().output_dir / "a.txt").write_text(str(x))
            return sw.Dir(sw.context().output_dir)
        @FOCUS
        def augment_N(images_N):
            (images_N / "flipped.txt").write_text("pixels")
        @sw.step
        def train_N(folder, augmented):
            return tell(sorted(path.name for path in folder.iterdir()))
        """,
        "folder_N = unpack_N(x)\nout_N = train_N(folder_N, augment_N(folder_N))",
        names="images_N",
        refusal="may",
    ),
]
