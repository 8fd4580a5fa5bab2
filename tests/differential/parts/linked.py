"""Objects that belong together: a model and its optimizer."""

from differential.parts.part import Part

OPTIMIZER = """
class Model_N:
    def __init__(self, x):
        self.weights = WEIGHTS
class Optimizer_N:
    def __init__(self, model):
        self.parameters = [model.weights]
    def step(self):
        for each in self.parameters:
            each[0] += 1
def fit_N(model, optimizer):
    optimizer.step()
    return float(model.weights[0])
"""
MODELS = {
    "": OPTIMIZER.replace("WEIGHTS", "[x, 0]"),
    "numpy": OPTIMIZER.replace("WEIGHTS", "np.full(SIZE, float(x))"),
    "views": OPTIMIZER.replace("WEIGHTS", "np.full(SIZE, float(x))").replace(
        "[model.weights]", "[model.weights[:1]]"
    ),
    "torch": """
def Model_N(x):
    return torch.nn.ParameterList([torch.nn.Parameter(torch.tensor(float(x)))])
def Optimizer_N(model):
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
def fit_N(model, optimizer):
    optimizer.zero_grad()
    (model[0] * 2).backward()
    optimizer.step()
    return model[0].item()
""",
}
TRAIN = """
@FOCUS
def train_N(model, optimizer, x):
    return tell(x, fit_N(model, optimizer))
"""
BUILD = """
@FOCUS
def build_N(x){}:
    model = Model_N(x)
    optimizer = Optimizer_N(model)
    return {}
"""
PAIR = BUILD.format(" -> tuple[object, object]", "model, optimizer")
LINKS = {
    "unpacked": (
        PAIR,
        "model_N, optimizer_N = build_N(x)\nout_N = train_N(model_N, optimizer_N, x)",
    ),
    "by-key": (
        BUILD.format("", "{'model': model, 'training': {'optimizer': optimizer}}"),
        "built_N = build_N(x)\n"
        "out_N = train_N(built_N['model'], x=x, optimizer=built_N['training']['optimizer'])",
    ),
    "by-field": (
        "@dataclasses.dataclass\nclass Built_N:\n    model: object\n    optimizer: object\n"
        + BUILD.format(" -> Built_N", "Built_N(model, optimizer)"),
        "built_N = build_N(x)\nout_N = train_N(built_N.model, built_N.optimizer, x)",
    ),
    "from-body": ("", "model_N = Model_N(n)\nout_N = train_N(model_N, Optimizer_N(model_N), x)"),
    "epochs": (
        PAIR + "@FOCUS\ndef epoch_N(model, optimizer) -> tuple[object, object]:\n"
        "    fit_N(model, optimizer)\n    return model, optimizer\n",
        "model_N, optimizer_N = build_N(x)\nmodel_N, optimizer_N = epoch_N(model_N, optimizer_N)\n"
        "out_N = train_N(model_N, optimizer_N, x)",
    ),
    "item-and-fixed": (
        PAIR,
        "model_N, optimizer_N = build_N(x)\n"
        "out_N = train_N.map([model_N], optimizer=optimizer_N, x=x)[0]",
    ),
    "two-steps": (
        "@sw.step\ndef build_N(x):\n    return Model_N(x)\n"
        "@FOCUS\ndef optimize_N(model):\n    return Optimizer_N(model)\n",
        "model_N = build_N(x)\nout_N = train_N(model_N, optimize_N(model_N), x)",
    ),
    "model-moves-on": (
        PAIR + "@FOCUS\ndef warm_N(model, optimizer):\n"
        "    fit_N(model, optimizer)\n    return model\n",
        "model_N, optimizer_N = build_N(x)\n"
        "out_N = train_N(warm_N(model_N, optimizer_N), optimizer_N, x)",
    ),
    "in-containers": (
        PAIR + "@FOCUS\ndef fit_all_N(models, config, x):\n"
        "    return tell(x, fit_N(models[0], config['optimizer']))\n",
        "model_N, optimizer_N = build_N(x)\n"
        "out_N = fit_all_N([model_N], {'optimizer': optimizer_N}, x)",
    ),
    "in-list": (
        BUILD.format("", "[model, 'notes', optimizer]"),
        "built_N = build_N(x)\nout_N = train_N(built_N[0], built_N[-1], x)",
    ),
    "through-dynamic": (
        PAIR + "@sw.pipeline(dynamic=True)\ndef choose_N(model, optimizer, x):\n"
        "    return train_N(model, optimizer, x)\n",
        "model_N, optimizer_N = build_N(x)\nout_N = choose_N(model_N, optimizer_N, x)",
    ),
    "pairs": (
        PAIR + "@FOCUS\ndef each_N(pair):\n    return fit_N(*pair)\n"
        "@sw.step\ndef gather_N(scores):\n    return tell(scores)\n",
        "out_N = gather_N(each_N.map(build_N.map([x, 5])))",
    ),
    "pairs-from-body": (
        "@FOCUS\ndef each_N(pair):\n    return fit_N(*pair)\n"
        "@sw.step\ndef gather_N(*scores):\n    return tell(scores)\n",
        "models_N = [Model_N(n), Model_N(5)]\n"
        "out_N = gather_N(x, each_N.map([(each, Optimizer_N(each)) for each in models_N]))",
    ),
    "bound-method": (
        "@FOCUS\ndef run_N(model, fit, x):\n    return tell(x, fit(model))\n",
        "model_N = Model_N(n)\n"
        "out_N = run_N(model_N, functools.partial(fit_N, optimizer=Optimizer_N(model_N)), x)",
    ),
    "globals": (
        "MODEL_N = Model_N(4)\nOPTIMIZER_N = Optimizer_N(MODEL_N)\n"
        "@FOCUS\ndef run_N(x):\n    return tell(x, fit_N(MODEL_N, OPTIMIZER_N))\n",
        "out_N = run_N(x)",
    ),
    "global-and-argument": (
        "MODEL_N = Model_N(4)\n"
        "@FOCUS\ndef run_N(optimizer, x):\n    return tell(x, fit_N(MODEL_N, optimizer))\n",
        "out_N = run_N(Optimizer_N(MODEL_N), x)",
    ),
    "optimizer-by-step": (
        "@FOCUS\ndef optimize_N(model):\n    return Optimizer_N(model)\n",
        "model_N = Model_N(n)\nout_N = train_N(model_N, optimize_N(model_N), x)",
    ),
}
# In these the link is between two steps' values, or a step's and the project's.
BETWEEN = ("two-steps", "model-moves-on", "optimizer-by-step", "global-and-argument")

PARTS = [
    Part(
        f"linked.{name}-{variant or 'python'}",
        model + TRAIN * ("train_N" in code + body) + code,
        body,
        choices={"SIZE": ["2", "40_000"]},
        library=variant.replace("views", "numpy"),
        is_chain=name != "through-dynamic",
        claims=("models",) * (variant == "torch"),
        names="model|optimizer|MODEL_N",
        refusal="may" if name in BETWEEN or variant == "views" else "",
    )
    for variant, model in MODELS.items()
    for name, (code, body) in LINKS.items()
]
