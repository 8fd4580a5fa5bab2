from types import SimpleNamespace
from typing import Any

from stepwell.store.encoding.codecs import _format_of, _stored_digest


def _get(codec: str) -> Any:
    form = _format_of(codec)
    return form and SimpleNamespace(read=form.read, write=lambda *a: form.write(*a, _stored_digest))  # type: ignore[call-arg]


FORMATS = SimpleNamespace(get=_get)  # moved
