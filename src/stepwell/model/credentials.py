"""Recognising secrets: by their names, in text, and in settings objects."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from types import ModuleType
from typing import Any, NamedTuple

from stepwell.model.urls import credential_spans

SHORTEST_SECRET = 6  # Shorter text turns up by chance, so only a name beside it marks it.
_SHORTEST_TOKEN = 16
_MOST_MEMBERS = 2000

# These match a name's words in lower case, with underscores between them.
_PASSWORD = (
    r"(^|_)([a-z]*pass(word|wd|phrase)|secret|pwd?$|authorization$|connection_string$"
    r"|(api|access|account|auth|encryption|licen[cs]e|private|secret|signing|subscription)_?key)"
    r"s?\d*(_|$)"
)
_MAYBE = r"(^|_)([a-z]*token|key|pass|auth|cookie|credentials?|dsn)(_?\d+|_prod|_dev|_test)?$"
# The first kind says where a secret is or what it is like. The others belong to data.
_HARMLESS = (
    r"_(arn|col|column|dir|env|field|file|header|id|label|len|length|name|path|prompt|ref|type|url"
    r"|user|var)$"
    r"|(^|_)(bos|cls|end|eos|image|last|mask|next|oov|pad|sep|special|start|stop|unk)_token$"
    r"|(^|_)(batch|blob|cache|data|file|foreign|group|id|index|input|join|label|merge|metric"
    r"|object|output|partition|primary|public|run|s3|sort|target|text)_key$"
)
_NO_SECRET = (
    r"(?s)\W*|(?i:none|null|true|false)|\$\w+|\$?\{.*\}|<.*>|\[[A-Z_]+\]|%\(?\w*\)?s"  # a stand-in
    r"|[\w./~-]*\.(json|ya?ml|pem|txt|key|env|toml|ini)|[~.]*/[a-z0-9_./-]*"  # a file
)
# Words, the name of a column, a date or a path. No service hands out such a key.
_ORDINARY = (
    r"(?!.*(secret|passw))([A-Z]?[a-z]{1,15}(ID|[A-Z][a-z]{2,15}|[_.-]([a-z]{1,15}|\d+))*\d?"
    r"|[\d_.:T-]+|.*[^!-~].*|[a-z0-9_=.-]*(/[a-z0-9_=.-]*)+|.*/.*\.\w{1,8})|.{0,5}"
)
_WORD = r"(?!.*(secret|passw|token))[A-Z]?[a-z]{1,11}|[\d.]+|.*[^!-~].*"
# Test databases have these, and they are words that must stay readable elsewhere.
_WELL_KNOWN = {"airflow", "default", "example", "mlflow", "password", "postgres", "secret"}

# A search that starts with fixed text is many times faster than one with alternatives.
_CUES = (b"pass", b"pw", b"secret", b"token", b"key", b"auth", b"cookie", b"credential", b"_string")
_REST_OF_NAME = rb"""[\w-]{0,40}(?=[\\"'\]]*[ \t]*[:=,]| [^ -])"""
_AFTER_NAME = r"""(?x)
    (?P<closed>\\?["'])? \]? (?: :\ [\w |]{3,20}(?=\ =) )? (?P<between>[ \t]*[:=,][ \t]*|\ )
    (?: [rb]?(?P<quote>\\?["']) (?P<quoted>(?:\\.|[^\\\n]){1,4000}?) (?P=quote)
      | (?:(?:Bearer|Basic|Token)\ )? (?P<bare>[^\s=,;&"'()\[\]{}<>\\][^\s,;&"'()\[\]{}<>\\]*+)
        (?![(\[]) )"""


class Found(NamedTuple):
    value: str
    is_certain: bool  # An uncertain one is blanked, but is no reason to refuse work.


@lru_cache(maxsize=4096)
def _kind(name: str) -> str:
    words = "_".join(re.findall(r"[A-Z]?[a-z]+\d*|[A-Z]+\d*(?![a-z])|\d+", name)).lower()
    if re.search(_HARMLESS, words):
        return ""
    if re.search(_PASSWORD, words):
        return "password"
    return "maybe" if re.search(_MAYBE, words) else ""


def names_secret(name: str, value: str) -> bool:
    """Whether a parameter, a setting or a variable of this name and value is a secret."""
    if not (kind := _kind(name)) or re.fullmatch(_NO_SECRET, value):
        return False
    if kind == "password":
        return True
    name = name.lower().lstrip("-")
    if len(value) < SHORTEST_SECRET or (name.endswith("token") and name != "token"):
        return len(value) >= SHORTEST_SECRET
    if name.endswith(("token", "pass")):
        return not re.fullmatch(_WORD, value)
    # People make up keys such as `my-test-key`, and name columns with underscores.
    is_made_up = name != "key" and re.fullmatch(r"[A-Za-z]+(-\w+)+", value)
    return bool(is_made_up) or not re.fullmatch(_ORDINARY, value[:200])


def is_telling(secret: str) -> bool:
    """Whether text that is the same as the secret can be taken for it, wherever it stands."""
    return len(secret) >= SHORTEST_SECRET and secret.lower() not in _WELL_KNOWN


def secret_spans(text: str, *, quoted_only: bool = False) -> list[tuple[int, int]]:
    """Where the text has the credentials of a URL, or gives a value to a secret's name."""
    spans = credential_spans(text)
    lower = text.encode("ascii", "replace").lower()  # It keeps every position.
    for cue in _CUES:
        for name in re.finditer(cue + _REST_OF_NAME, lower) if cue in lower else ():
            if span := _value_after(text, *name.span(), quoted_only):
                spans.append(span)
    return spans


def _value_after(text: str, cue: int, end: int, quoted_only: bool) -> tuple[int, int] | None:
    found = _after_name().match(text, end)
    if not found or (quoted_only and not found["quoted"]):
        return None
    name = re.split(r"[^\w-]", text[max(cue - 40, 0) : end])[-1]
    between, is_flag = found["between"], name.startswith("--")
    # A comma follows a name in `getenv("NAME", "default")` and in a list of arguments.
    has_default = found["closed"] and found["quoted"] and (is_flag or name.isupper())
    if (between == " " and not is_flag) or ("," in between and not has_default):
        return None
    group = "quoted" if found["quoted"] else "bare"
    return found.span(group) if names_secret(name, found[group]) and not _is_code(found) else None


@lru_cache(maxsize=1)
def _after_name() -> re.Pattern[str]:
    return re.compile(_AFTER_NAME)


def _is_code(found: re.Match[str]) -> bool:
    """Tracebacks and stored source have lines such as `connect(password=args.password)`."""
    bare, following = found["bare"], found.string[found.end() : found.end() + 1]
    if not bare or not re.fullmatch(r"[A-Za-z_.]+:?", bare):
        return False
    return following in (",", ")") or bare in ("str", "bytes") or bare.endswith(":")


def secrets_in_text(text: str, *, quoted_only: bool = False) -> list[str]:
    found = [text[start:end] for start, end in secret_spans(text, quoted_only=quoted_only)]
    return [*found, *url_passwords(text)]


def url_passwords(text: str) -> Iterator[str]:
    """The passwords, tokens and signatures of the URLs in the text."""
    for start, end in credential_spans(text):
        secret = text[start:end]
        secret = secret.partition(":")[2] or secret if text[end : end + 1] == "@" else secret
        if not re.fullmatch(_NO_SECRET, secret):
            yield secret
            if "%" in secret:
                from urllib.parse import unquote

                yield unquote(secret)


def secrets_in_value(name: str, value: object) -> list[Found]:
    """Search a value and the settings in it. Of a large one, only the top is searched."""
    found: list[Found] = []
    pending: list[tuple[str, Any]] = [(name, value)]
    for key, each in pending:
        if isinstance(each, str) or (type(each) is int and _kind(key) == "password"):
            found += _secrets_in_setting(key, str(each))
        elif len(pending) < _MOST_MEMBERS and not isinstance(each, int | float | None):
            with suppress(Exception):  # A mapping or a proxy may run any code.
                pending += _members(key, each)
    return found


def _secrets_in_setting(name: str, text: str) -> Iterator[Found]:
    if names_secret(name, text):
        is_token = len(text) >= _SHORTEST_TOKEN and not re.fullmatch(_ORDINARY, text[:200])
        yield Found(text, _kind(name) == "password" or (is_token and name.lower() != "key"))
    elif len(text) < 4096 and ("=" in text or ":" in text):
        yield from (Found(each, True) for each in url_passwords(text))
        yield from (Found(each, False) for each in secrets_in_text(text))


def _members(name: str, value: Any) -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping):
        members = ((str(key), value[key]) for key in value)
    elif isinstance(value, list | tuple):
        names = getattr(value, "_fields", None) or [name] * min(len(value), _MOST_MEMBERS)
        members = (pair for pair in zip(names, value, strict=False))
    elif isinstance(value, type | ModuleType):
        return
    else:
        slots = {key: getattr(value, key, None) for key in getattr(type(value), "__slots__", ())}
        fields = getattr(value, "__dict__", None) or slots
        members = ((k, v) for k, v in fields.items() if type(v) is str or not k.startswith("_"))
    for key, member in islice(members, _MOST_MEMBERS):
        # In `secrets: {openai: ...}` the entry's own name says nothing.
        yield ("key" if _kind(name) and not _kind(key) else key), member
