"""Objects whose state lives outside them, so that they are no data."""

from stepwell.fingerprint.values.names import lineage, per_class

_CLASSES = {
    "logger": "logging.Logger logging.LoggerAdapter logging.Handler loguru.Logger"
    " structlog.BoundLoggerBase structlog.BoundLoggerLazyProxy",
    "lock": "_thread.lock _thread.RLock threading._RLock threading.Condition threading.Semaphore"
    " multiprocessing.SemLock multiprocessing.Condition asyncio.Lock asyncio.Semaphore"
    " asyncio.Condition",
    "thread or process": "threading.Thread multiprocessing.BaseProcess subprocess.Popen",
    "signal between threads": "threading.Event threading.Barrier multiprocessing.Event"
    " multiprocessing.Barrier asyncio.Event",
    "thread's own state": "_thread._local _contextvars.ContextVar",
    "queue": "queue.Queue _queue.SimpleQueue asyncio.Queue multiprocessing.Queue"
    " multiprocessing.SimpleQueue",
    "executor": "concurrent.Executor multiprocessing.Pool asyncio.AbstractEventLoop",
    "pending result": "concurrent.Future _asyncio.Future",
    "generator": "builtins.generator builtins.coroutine builtins.async_generator",
    "file handle": "_io._IOBase mmap.mmap tempfile._TemporaryFileWrapper zipfile.ZipFile"
    " tarfile.TarFile shelve.Shelf pyarrow.NativeFile h5py.HLObject",
    "native library": "ctypes.CDLL",
    "cache on disk": "joblib.Memory joblib.MemorizedFunc",
    "temporary folder": "tempfile.TemporaryDirectory",
    "connection": "_socket.socket _ssl._SSLContext http.HTTPConnection"
    " multiprocessing._ConnectionBase multiprocessing.BaseProxy sqlite3.Connection sqlite3.Cursor"
    " _duckdb.DuckDBPyConnection duckdb.DuckDBPyConnection psycopg.BaseConnection"
    " psycopg2.connection pymysql.Connection sqlalchemy.Engine sqlalchemy.Connection"
    " sqlalchemy.Session botocore.BaseClient pymongo.MongoClient redis.Redis",
    "attribute of a mapped class": "sqlalchemy.QueryableAttribute",
    "view of data kept elsewhere": "_duckdb.DuckDBPyRelation duckdb.DuckDBPyRelation"
    " pyarrow.FileSystemDataset pyarrow.RecordBatchReader os._Environ random.SystemRandom",
}
_NATURES: dict[str, str | None] = {
    **{name: nature for nature, names in _CLASSES.items() for name in names.split()},
    "_io.BytesIO": None,
    "_io.StringIO": None,
}


@per_class
def nature(kind: type) -> str | None:
    """What sort of opaque thing a class's instances are, or None if they are data."""
    return next((_NATURES[name] for name in lineage(kind) if name in _NATURES), None)
