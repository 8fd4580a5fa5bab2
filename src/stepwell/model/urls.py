"""These functions tell URLs from paths, and keep their secrets out of messages and records."""

import re

_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]*://"
# In these, everything after the bucket is a literal key.
CLOUD_OF_SCHEME = {
    **dict.fromkeys(("s3", "s3a"), "s3"),
    **dict.fromkeys(("gs", "gcs"), "gs"),
    **dict.fromkeys(("az", "azure", "abfs", "abfss", "wasb", "wasbs"), "az"),
}

# A pasted password may hold slashes. Only digits after the colon would make it a port.
_PASTED_LOGIN = r"://([^\s/:@\[]+:(?!\d*[/?#,\"'])[^\s@]*)@"
# A bucket has no port.
_BUCKET_LOGIN = r"(?i)(?:(?<=\bs3)|(?<=\bs3a))://([^\s/:@]+:[^\s@]*)@"

_SIGNATURE = r"sig|(x-amz-|x-goog-)?signature"
_SECRET = (
    rf"{_SIGNATURE}|x-(amz|goog)-(credential|security-token)|auth|authorization|jwt"
    r"|[^&=]*(secret|password|passwd)|pwd|((access|auth|api|id|private|refresh|session)[-_]?)?token"
    r"|(api|access|account|secret)[-_]?key"
)
# These are harmless alone, but they change each time that the same object is signed.
_SIGNED_WITH = (
    r"x-(amz|goog)-.*|awsaccesskeyid|googleaccessid|expires|policy|key-pair-id"
    r"|s[eiprstv]|s(rt|pr|ip|dd|es|cid|aoid|uoid)|sk(oid|tid|[tesv])"
)


def is_url(where: str) -> bool:
    return re.match(_SCHEME, where) is not None


def scheme_of(where: str) -> str:
    """Return the scheme in lower case, or "" for a path."""
    return where.partition("://")[0].lower() if is_url(where) else ""


def without_credentials(text: str) -> str:
    """Remove user names, passwords, signatures and tokens from each URL in the text."""
    if "://" not in text:
        return text
    text = re.sub(_BUCKET_LOGIN, "://", re.sub(_PASTED_LOGIN, "://", text))
    text = re.sub(r"(?<=[A-Za-z0-9])://([^\s/?#]*)@", _without_user, text)
    return re.sub(rf"\b({_SCHEME}[^?\n]*)\?([^\s#\"'<>()]*)", _without_secret_parameters, text)


def credential_spans(text: str) -> list[tuple[int, int]]:
    """Find where the URLs in the text have a login, a signature or a token."""
    if "://" not in text:
        return []
    # Over HTTP, a user name that stands alone is usually a token.
    logins = (_PASTED_LOGIN, _BUCKET_LOGIN, r"://([^\s/?#]*:[^\s/?#]*)@", r"tps?://([^\s/?#]+)@")
    patterns = logins if "@" in text else ()
    spans = [found.span(1) for pattern in patterns for found in re.finditer(pattern, text)]
    for url in re.finditer(r"://[^\s?]{0,2000}\?[^\s#\"'<>()]*", text) if "?" in text else ():
        pairs = re.finditer(rf"(?i)[?&](?=[\w-]+=)(?:{_SECRET})=(?P<value>[^&]+)", url[0])
        spans += ((url.start() + p.start("value"), url.start() + p.end()) for p in pairs)
    return spans


def last_part(where: str) -> str:
    """Return the name of the file or folder that a path or URL points to."""
    scheme = scheme_of(where)
    if not scheme:
        return where.rstrip("/").rpartition("/")[2]
    rest = without_credentials(where).partition("://")[2]
    if scheme in CLOUD_OF_SCHEME:
        return last_part(rest)
    from urllib.parse import unquote

    name = re.split("[?#]", rest)[0].rstrip("/").rpartition("/")[2]
    # An encoded slash stays encoded, so that a name is always a single part.
    return unquote(name, errors="surrogateescape").replace("/", "%2F")


def _without_user(match: re.Match[str]) -> str:
    scheme = re.split(r"[^a-z0-9]", match.string[: match.start()][-8:].lower())[-1]
    names_a_container = CLOUD_OF_SCHEME.get(scheme) == "az" and ":" not in match[1]
    return match[0] if names_a_container else "://"


def _without_secret_parameters(match: re.Match[str]) -> str:
    pairs = [(pair.partition("=")[0].lower(), pair) for pair in match[2].split("&")]
    signed = any("=" in pair and re.fullmatch(_SIGNATURE, name) for name, pair in pairs)
    last_scheme = re.findall(_SCHEME, match[1])[-1]
    if not signed and scheme_of(last_scheme) in CLOUD_OF_SCHEME:
        return match[0]
    dropped = f"{_SECRET}|{_SIGNED_WITH}" if signed else _SECRET
    kept = [pair for name, pair in pairs if "=" not in pair or not re.fullmatch(dropped, name)]
    return f"{match[1]}?{'&'.join(kept)}" if kept else match[1]
