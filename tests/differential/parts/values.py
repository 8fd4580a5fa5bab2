"""Values that must reach the next step as they were, and parameters typed as Python literals."""

from differential.parts.part import Part

# The library, a value, and what the next step does with it.
VALUES = {
    "containers": ("", "{(1, 2): [x, (), {3}], None: b'a', 2.0: -0.0}", "repr(it)"),
    "counts": ("", "collections.defaultdict(int, b=x)", "it['a'], list(it)"),
    "window": ("", "collections.deque([1, x], maxlen=2)", "it.append(3), list(it)"),
    "numbers": ("", "[2**70 + x, float('nan'), True, 1j, fractions.Fraction(1, 3)]", "repr(it)"),
    "text": ("", "['é\\udcff\\0', '', str(x)]", "ascii(it)"),
    "same-rows": ("", "[[x]] * 2", "it[0].append(1), it"),
    "equal-rows": ("", "[[x], [x]]", "it[0].append(1), it"),
    "function": ("", "lambda value: value + x", "it(1)"),
    "array": (
        "numpy",
        "np.asfortranarray(np.arange(6, dtype='>i2').reshape(2, 3) + x)",
        "it.fill(1), str(it.dtype), it.flags.f_contiguous",
    ),
    "masked": ("numpy", "np.ma.masked_less([-1, x], 0)", "float(it.mean())"),
    "scalars": ("numpy", "[np.float32(x), np.bool_(True), np.array(x), np.str_('a')]", "repr(it)"),
    "frame": (
        "pandas",
        "pd.DataFrame({0: pd.Categorical(['b', 'a'], ['b', 'a']), 'l': [[x], (1,)]}, index=[5, 3])",
        "it.sort_values(0).to_csv(), str(it.dtypes), repr(it.columns)",
    ),
    "dates": (
        "pandas",
        "pd.Series([x, None], pd.date_range('2020', periods=2, tz='UTC'), dtype='Int64')",
        "str(it.shift(1, freq='infer')), str(it.index.freq)",
    ),
    "tensor": ("torch", "torch.full([2], x * 1.0, requires_grad=True)", "repr(it)"),
}
# The annotation and the default, and two literals.
LITERALS = {
    "names": (": list[str] = []", "['age','bmi']", '["a, b", "it\'s"]'),
    "sizes": (": tuple[int, ...] = ()", "(64, 32)", "(8,)"),
    "shape": (": tuple[int, str] = (0, '')", "(3, 'same')", "(1, 'valid')"),
    "rates": (": list[float] = []", "[1e-3, .5]", "[0.1,]"),
    "pairs": (": list[tuple[str, int]] = []", "[('a', 1), ('b', 2)]", "[]"),
    "table": (": dict = {}", "{'depth': None, 'bias': True}", "{'layers': [1, (2, 3)]}"),
    "weights": (": dict[int, float] = {}", "{0: 1.0, 1: 2.5}", "{0: 0.5}"),
    "grid": (": dict[str, list[int]] = {}", "{'depth': [1, 2]}", "{}"),
    "labels": (": set[str] = set()", "{'cat'}", "{'dog'}"),
    "optional": (": list[int | None] | None = [1]", "None", "[None, 3]"),
    "flags": (": list[bool] = []", "[True, False]", "[False]"),
    "flag": (": bool = False", "True", "False"),
    "bare-list": (": list = []", "[1, 'a', None]", "[[1], [2.5]]"),
    "by-default": ("=['age']", "['sex', 'bp']", "['1', 'None']"),
    "by-tuple": ("=(0.9, 0.999)", "(0.5, 0.9)", "(0.1, 0.2)"),
    "count": (": int = 0", "1_000", "-3"),
    "accents": (": list[str] = []", "['é', '猫']", "['a\\tb']"),
}

PARTS = [
    *(
        Part(
            f"values.{name}",
            f"@FOCUS\ndef make_N(x):\n    return {value}\n"
            f"@FOCUS\ndef use_N(it):\n    return tell({use})",
            "out_N = use_N(make_N(x))",
            library=library,
        )
        for name, (library, value, use) in VALUES.items()
    ),
    *(
        Part(
            f"parameters.{name}",
            "@FOCUS\ndef show_N(value, x):\n    return tell(x, repr(value))",
            "out_N = show_N(value_N, x)",
            parameter=(f"value_N{declared}", first, second),
            stays=True,
        )
        for name, (declared, first, second) in LITERALS.items()
    ),
]
