"""Facts that whole families of libraries share.

A library is listed here while its family is all that Stepwell knows of it. Once there is more to
say, it leaves its list and gets a module of its own.
"""

from __future__ import annotations

from .interface import Adapter, Traits

_NATIVE_CLIENTS = """
    MySQLdb adbc_driver_postgresql adbc_driver_snowflake confluent_kafka connectorx cx_Oracle grpc
    ibm_db mariadb obstore oracledb pycurl pymssql pyodbc turbodbc uvloop
"""
_URL_READERS = "deltalake rasterio"
_PYTHON_READERS = "PIL requests yaml"
_QUIET = "coloredlogs comet_ml mlflow neptune pytest sentry_sdk"
_DOCSTRING_READERS = """
    anthropic autogen crewai docopt dspy instructor langchain langgraph litellm llama_index ollama
    openai outlines ply pydantic_ai smolagents
"""
_DEBUGGERS = "_pydev debugpy pydevd"
_CLOCK_RELAYS = "arrow django.utils.timezone pendulum"
_VARIABLE_RELAYS = (
    "antlr4 decouple dynaconf environ environs envparse omegaconf starlette.config typer"
)
_CONNECTIONS = "pymongo.MongoClient pymysql.Connection redis.Redis"
_REGISTRIES = {
    "fastcore": r"fastcore\..*patch",
    "spacy": r"spacy\..*(component|factory|registry)",
    "thinc": r"thinc\..*(component|factory|registry)",
}
# These size the pools of the native runtimes that Python libraries load.
OPENMP_VARIABLE = "OMP_NUM_THREADS"
BLAS_VARIABLES = frozenset({"OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"})
_OTHER_POOL_VARIABLES = ("VECLIB_MAXIMUM_THREADS", "RAYON_NUM_THREADS")


def _family(names: str, adapter: Adapter) -> dict[str, Adapter]:
    return dict.fromkeys(names.split(), adapter)


FAMILIES = {
    **_family(_NATIVE_CLIENTS, Adapter(connects_natively=True)),
    **_family(_URL_READERS, Adapter(reads_urls=True)),
    **_family(_PYTHON_READERS, Adapter(opens_files_in_python=True)),
    **_family(_QUIET, Adapter(is_quiet=True)),
    **_family(_DOCSTRING_READERS, Adapter(reads_docstrings=True)),
    **_family(_DEBUGGERS, Adapter(has_harmless_threads=True)),
    **{e.partition(".")[0]: Adapter(clock_relays=(e,)) for e in _CLOCK_RELAYS.split()},
    **{e.partition(".")[0]: Adapter(variable_relays=(e,)) for e in _VARIABLE_RELAYS.split()},
    **{
        package: Adapter(classes={name: Traits(opaque="connection")})
        for package, name in (each.split(".") for each in _CONNECTIONS.split())
    },
    **{name: Adapter(setter_patterns=(each,)) for name, each in _REGISTRIES.items()},
    "cloudpickle": Adapter(pickling_modules=("cloudpickle",)),
    "loky": Adapter(pool_modules=("loky",)),
    "numexpr": Adapter(pool_variables=("NUMEXPR_NUM_THREADS",)),
    "native runtimes": Adapter(
        pool_variables=(OPENMP_VARIABLE, *sorted(BLAS_VARIABLES), *_OTHER_POOL_VARIABLES),
        scratch_patterns=("/dev/shm/__KMP_.*",),
    ),
}
# These entries also stand for each package whose name starts with theirs.
PREFIXES = ("_pydev", "autogen", "langchain", "pydevd")

# The words below betray a habit in the project's code, which needn't name the library that has it.

# Libraries look up names from a text in their caller's globals. The words show such a call, and
# the pattern finds the piece of the text that may hold names.
TEXT_EVALUATORS = {
    ("query", "eval"): r"@[\w.]+",
    ("query", "sql", "execute", "SQLContext"): r"(?i)(?<=\bfrom|\bjoin)\s+\w+",
    ("ols", "glm", "logit", "from_formula", "dmatrix", "dmatrices", "model_matrix"): r".*[~(].*",
    ("ne", "numexpr", "pd.eval", "pandas.eval", "TypeAdapter"): r".+",
}
DOCSTRING_WORDS = frozenset({"model_json_schema", "json_schema"})
ANNOTATION_WORDS = frozenset({"TypeAdapter", "validate_call"})
ENVIRONMENT_WORDS = frozenset({"dotenv"})
# Each of these asks for the date in compiled code if it is given one of these texts.
CLOCK_CALLS = {"numpy.datetime64": ("now", "today")}
# A function that calls one of these makes a random generator of its own.
GENERATOR_CONSTRUCTORS = frozenset(
    {"Generator", "RandomState", "SeedSequence", "default_rng", "seed_instance"}
)
