"""What holds for many libraries at once: lists of those with one habit, and telltale words.

A library gets a module in `adapters` as soon as there is anything to say of it alone, such as a
class, a path or a pattern. Until then its name in a list says all, and a list shows the whole
family at a glance, which seventy files of one line wouldn't. So a library is either here or there.
"""

from __future__ import annotations

from .interface import Adapter

# These packages have the member of `Adapter` set.
_FLAGGED = {
    "caches_files": "jinja2 kedro kedro_datasets plotly seaborn xarray",
    "connects_natively": """
        MySQLdb adbc_driver_postgresql adbc_driver_snowflake confluent_kafka connectorx cx_Oracle
        grpc ibm_db mariadb obstore oracledb pycurl pymssql pyodbc turbodbc uvloop
    """,
    "has_harmless_threads": "_pydev debugpy pydevd",
    "is_quiet": "coloredlogs comet_ml neptune pytest sentry_sdk tensorboard",
    "keeps_no_state": """
        attrs einops imageio imblearn jinja2 kedro kedro_datasets markupsafe msgpack msgspec
        openpyxl orjson
        plotly pydantic_core pytz regex requests seaborn skimage statsmodels tabulate tenacity tomli
        torchmetrics typing_extensions typer xarray xxhash
    """,
    "only_stamps": """
        accelerate adlfs azure boto3 gcsfs google kubernetes s3fs
        cloudpickle coloredlogs comet_ml dask dill distributed faker kedro
        filelock gensim imageio imblearn jax multiprocess
        neptune nltk openpyxl optuna peft plotly psutil pytest ray requests
        seaborn sentence_transformers sentry_sdk shap skimage statsmodels tenacity tensorboard
        tensorboardX tensorflow timm torchmetrics urllib3 xarray
    """,
    "shows_its_files": """
        _cffi_backend _polars_runtime _soundfile_data
        aiohttp blake3 bson cftime charset_normalizer contourpy cryptography
        fontTools frozenlist google greenlet hf_xet jaxlib kiwisolver llvmlite markupsafe ml_dtypes
        msgpack msgspec multidict orjson propcache psutil pydantic_core regex requests rpds shap
        skimage statsmodels tornado wcwidth wrapt xxhash yarl
        _kernel_lib blis cymem murmurhash optree preshed soxr
    """,
    "reads_docstrings": """
        anthropic autogen crewai docopt dspy instructor langchain langgraph litellm llama_index
        ollama openai outlines ply pydantic_ai smolagents
    """,
    "relates_classes": "sqlmodel",
}
# These modules are listed under the member of their package's `Adapter`.
_LISTED = {
    "clock_relays": "arrow django.utils.timezone faker.providers pendulum",
    "pool_modules": "loky",
    "variable_relays": """
        antlr4 decouple dynaconf environ environs envparse jinja2 starlette.config
        typer
    """,
}
# These entries also stand for each package whose name starts with theirs.
PREFIXES = ("_polars_runtime", "_pydev", "autogen", "langchain", "pydevd")


def _adapters() -> dict[str, Adapter]:
    adapters: dict[str, Adapter] = {}
    for member, modules in (_FLAGGED | _LISTED).items():
        for module in modules.split():
            adapter = adapters.setdefault(module.partition(".")[0], Adapter())
            fact = True if member in _FLAGGED else (*getattr(adapter, member), module)
            setattr(adapter, member, fact)
    return adapters


FAMILIES = _adapters()

# Each entry says why those variables change no result when a library reads them.
HARMLESS_VARIABLES = {
    "They say where a library keeps what it downloads or compiles. The models there count.": """
        HF_HOME HF_*_CACHE HUGGINGFACE_HUB_CACHE MPLCONFIGDIR NUMBA_CACHE_DIR
        SENTENCE_TRANSFORMERS_HOME
        TORCH_HOME TORCHINDUCTOR_CACHE_DIR TRANSFORMERS_CACHE TRITON_CACHE_DIR JOBLIB_TEMP_FOLDER
    """,
    "They keep a library from asking its hub. The revision that it gets counts.": """
        HF_HUB_OFFLINE HF_DATASETS_OFFLINE TRANSFORMERS_OFFLINE
    """,
    "They decide where a tracker logs, or how progress and figures are shown.": """
        COMET_* DVCLIVE_* LOGURU_* MLFLOW_* NEPTUNE_* SENTRY_* TQDM_* WANDB_* MPLBACKEND
        *_DISABLE_PROGRESS_BARS
    """,
    "They set how long a download may take, or how threads and workers share the cores.": """
        HF_HUB_*_TIMEOUT HF_HUB_DISABLE_XET HF_XET_* KMP_* LOKY_* NCCL_* OMP_* GOMP_* OPENBLAS_*
        TOKENIZERS_PARALLELISM POLARS_ALLOW_EXTENSION _RJEM_MALLOC_CONF
    """,
}

# These size the pools of the native runtimes that many libraries load.
OPENMP_VARIABLE = "OMP_NUM_THREADS"
BLAS_VARIABLES = frozenset({"OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"})

# Through these, the project calls compiled code of its own choice.
FOREIGN_FUNCTIONS = ("ctypes", "cffi", "_cffi_backend")

# The words below betray a habit in the project's code, which needn't name the library that has it.

# Libraries look up names from a text in their caller's globals. The words show such a call, and
# the pattern finds the piece of the text that may hold names.
TEXT_EVALUATORS = {
    ("query", "eval"): r"@[\w.]+",
    ("query", "sql", "execute", "from_query", "SQLContext"): r"(?i)(?<=\bfrom|\bjoin)\s+\w+",
    ("ols", "glm", "logit", "from_formula", "dmatrix", "dmatrices", "model_matrix"): r".*[~(].*",
    ("ne", "numexpr", "pd.eval", "pandas.eval", "TypeAdapter"): r".+",
}
# What these merge into a section may refer to the rest of that section's config.
MERGING_CALLS = r"OmegaConf\.(unsafe_)?merge|.*\.merge_with\w*"
DOCSTRING_WORDS = frozenset({"model_json_schema", "json_schema"})
ANNOTATION_WORDS = frozenset({"TypeAdapter", "validate_call"})
SQL_WORDS = frozenset({"execute", "query", "read_sql", "read_sql_query", "sql"})
ENVIRONMENT_WORDS = frozenset({"dotenv"})
# Libraries read these files as they are imported.
IMPORT_FILE_WORDS = frozenset({"matplotlibrc", "keras.json"})
# These are patterns for calls. The first kind always changes a library's state, the second does
# so if its result is unused, and the third changes the object that it is called on.
SETTER_CALLS = r"set_(?!index|axis|column)\w+|seterr|listens_for|custom_op"
CONFIGURING_CALLS = r"^rc$|rcParams|switch_backend"
CHANGING_CALLS = r"(partial_)?fit|load_state|normal$|standard_|integers|permut"
# These make clients that connect in compiled code.
NATIVE_CLIENTS = frozenset({"AzureFileSystem", "GcsFileSystem", "HadoopFileSystem", "S3FileSystem"})
# Each of these asks for the date in compiled code if it is given one of these texts.
CLOCK_CALLS = {"numpy.datetime64": ("now", "today")}
# A function that calls one of these makes a random generator of its own.
GENERATOR_CONSTRUCTORS = frozenset(
    {"Generator", "RandomState", "SeedSequence", "default_rng", "seed_instance"}
)
