"""Which parameters shape the graph.

The body is traced again with each one unknown. A parameter stays open only if that needs no
value and gives the same graph. Tasks check the graph again, for what slips through as text.
"""

import inspect
import io
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

from msgspec.structs import replace

from stepwell.authoring.binding import named_parameters
from stepwell.authoring.pipeline import Pipeline
from stepwell.config.settings import Settings
from stepwell.fingerprint.project import Project
from stepwell.integrations.exports.runtime.parts import shape_of
from stepwell.integrations.exports.unknown import TEXT, Needs, Unknown
from stepwell.loading.program import Program
from stepwell.loading.request import Request
from stepwell.model.errors import StepwellError, UsageError
from stepwell.runner.traced import TracedPipeline, trace


class Shaper:
    def __init__(
        self, pipeline: Pipeline[..., Any], program: Program, settings: Settings, request: Request
    ) -> None:
        self.pipeline = pipeline
        self._program, self._settings, self._request = program, settings, request
        signature = pipeline._signature
        self.names = list(dict.fromkeys([*named_parameters(signature), *request.params]))
        self.open = [
            name
            for name in self.names
            if name not in request.params
            and signature.parameters[name].default is inspect.Parameter.empty
        ]
        self._project = Project(program.root)

    @contextmanager
    def traced(self) -> Iterator[TracedPipeline]:
        """With the values that were given, and the parameters that have none unknown."""
        needs = Needs(self._project)
        with ExitStack() as stack:
            try:
                traced = self._trace(stack, self.open, needs)
            except StepwellError as error:
                self._require(needs.lines)
                if self.open:
                    hint = f"If it needs the value of {' or '.join(self.open)}, give that with -p."
                    error.hint = f"{error.hint} {hint}".strip()
                raise
            named = (
                n.where for n in traced.graph.nodes if TEXT in "".join([n.id, *n.options.tags])
            )
            self._require(needs.lines or dict(zip([" or ".join(self.open)], named, strict=False)))
            yield traced

    def frozen(self, traced: TracedPipeline) -> dict[str, str]:
        """Each with the line that needs its value."""
        found, shape = {}, shape_of(traced)
        for name in (name for name in self.names if name not in self.open):
            needs, where = Needs(self._project), ""
            with ExitStack() as stack:
                stack.enter_context(redirect_stdout(io.StringIO()))
                stack.enter_context(redirect_stderr(io.StringIO()))
                try:
                    is_same = shape_of(self._trace(stack, [*self.open, name], needs)) == shape
                except StepwellError as error:
                    is_same, where = False, error.where
            if needs.lines or not is_same:
                found[name] = needs.lines.get(name) or where or self.pipeline._where
        return found

    def _trace(self, stack: ExitStack, unknown: list[str], needs: Needs) -> TracedPipeline:
        params = {**self._request.params, **{name: Unknown(name, needs) for name in unknown}}
        request = replace(self._request, params=params)
        traced = trace(self.pipeline, self._program, self._settings, request, needs.watching())
        return stack.enter_context(traced)

    def _require(self, lines: Mapping[str, str]) -> None:
        for name, where in lines.items():
            raise UsageError(
                f"the parameter {name} shapes the graph, so the export needs its value",
                "Give it with -p, or give it a default.",
                where,
            ) from None
