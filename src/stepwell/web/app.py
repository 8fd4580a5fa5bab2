"""The routes. Requests name runs, steps and files, never a place in the store."""

from collections.abc import Callable
from pathlib import Path

from starlette.applications import Starlette
from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from stepwell.model import serial
from stepwell.model.errors import StepwellError, UsageError
from stepwell.model.records import StepRecord
from stepwell.model.urls import without_credentials
from stepwell.reports.comparing import compare
from stepwell.store.store import Store
from stepwell.web import files, views
from stepwell.web.contents import Content
from stepwell.web.downloads import download
from stepwell.web.guard import guarded
from stepwell.web.index import RunIndex
from stepwell.web.listing import list_runs
from stepwell.web.logs import log_window
from stepwell.web.open_runs import OpenRuns
from stepwell.web.previews import preview

PAGES = ("/", "/runs/{run}", "/compare")  # people keep links to these
_STATIC = Path(__file__).with_name("static")


def _number(query: QueryParams, name: str) -> int | None:
    text = query.get(name)
    if text is not None and not (text.isdecimal() and len(text) < 16):
        raise UsageError(f"{name} must be a whole number, not '{text}'")
    return None if text is None else int(text)


class _Api:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._index = RunIndex(store)
        self._runs = OpenRuns(store)

    def store(self, query: QueryParams) -> object:
        return {"url": self._store.volume.url()}

    def runs(self, query: QueryParams) -> object:
        return list_runs(self._index.snapshot(), query, _number(query, "page") or 1)

    def run(self, query: QueryParams) -> object:
        return views.run_view(self._store, self._runs.read(query.get("run", "")))

    def step(self, query: QueryParams) -> object:
        return views.step_view(self._store, self._step(query))

    def log(self, query: QueryParams) -> object:
        start, end = _number(query, "start"), _number(query, "end")
        return log_window(self._store, self._step(query), start, end)

    def files(self, query: QueryParams) -> object:
        return files.list_files(self._store, self._step(query), _number(query, "page") or 1)

    def preview(self, query: QueryParams) -> object:
        return preview(self._file(query))

    def compare(self, query: QueryParams) -> object:
        return compare(self._store, query.getlist("run"), with_same=True)

    def curves(self, query: QueryParams) -> object:
        return [views.run_curves(self._runs.read(run)) for run in query.getlist("run")]

    def raw(self, request: Request) -> Response:
        return download(self._file(request.query_params), "download" in request.query_params)

    def _step(self, query: QueryParams) -> StepRecord:
        return self._runs.read(query.get("run", "")).step(query.get("step", ""))

    def _file(self, query: QueryParams) -> Content:
        return files.find_file(self._store, self._step(query), query.get("file", ""))


def _json(value: object, status: int = 200) -> Response:
    return Response(serial.dumps(value), status, media_type="application/json")


def _json_route(answer: Callable[[QueryParams], object]) -> Route:
    return Route(f"/api/{answer.__name__}", lambda request: _json(answer(request.query_params)))


def _page(request: Request) -> Response:
    return FileResponse(_STATIC / "index.html")


def _fault(request: Request, error: Exception) -> Response:
    assert isinstance(error, StepwellError)
    said = {"error": without_credentials(error.message), "hint": error.hint}
    return _json(said, 404 if isinstance(error, UsageError) else 503)


def make_app(store: Store) -> ASGIApp:
    api = _Api(store)
    answers = [api.store, api.runs, api.run, api.step, api.log, api.files, api.preview]
    routes = [
        *(Route(path, _page) for path in PAGES),
        *map(_json_route, [*answers, api.compare, api.curves]),
        Route("/raw", api.raw),
        Mount("/static", StaticFiles(directory=_STATIC)),
    ]
    return guarded(Starlette(routes=routes, exception_handlers={StepwellError: _fault}))
