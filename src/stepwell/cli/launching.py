"""From a command line to a traced pipeline, and from a finished run to its output."""

import gc
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import click

from stepwell.cli.main import EXIT_CANCELLED, EXIT_FAILED
from stepwell.cli.options import F, json_option, pairs, store_options
from stepwell.cli.output import project_output_to_stderr, say_json, show_error
from stepwell.model.errors import StepwellError, UsageError
from stepwell.model.records import Launch, RunRecord
from stepwell.model.secrecy import is_public

if TYPE_CHECKING:
    from stepwell.reports.progress import Progress
    from stepwell.reports.runs import Run
    from stepwell.runner.traced import TracedPipeline

_EXITS = {"succeeded": 0, "cancelled": EXIT_CANCELLED}
_OPTIONS = [
    click.argument("target", metavar="FILE[:PIPELINE]", type=click.Path(readable=False)),
    click.option(
        "-p",
        "--param",
        multiple=True,
        metavar="NAME=VALUE",
        help="Set a parameter of the pipeline.",
    ),
    click.option("--label", multiple=True, metavar="KEY=VALUE", help="Label the run."),
    click.option(
        "--experiment", metavar="NAME", help="Group the run. Default: the pipeline's name."
    ),
    store_options,
    click.option("--no-cache", is_flag=True, help="Run every step, and replace its result."),
    click.option(
        "--refresh", multiple=True, metavar="STEP", help="Run this step, and replace its result."
    ),
    click.option("--until", metavar="STEP", help="Run only this step and what it needs."),
    click.option("-j", "--jobs", type=int, metavar="N", help="Steps at once. Default: the cores."),
    json_option,
]


def pipeline_options(command: F) -> F:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


class PipelineCommand(click.Command):
    """Also takes the options that formats add, which are looked up only when they are needed.

    The command gets those that were given as `format_options`.
    """

    allow_extra_args = True  # so that they can be refused with a remedy
    _added: Mapping[str, list[click.Option]] = {}

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            extra = super().parse_args(ctx, list(args))
        except click.NoSuchOption:
            self._add_options()
            extra = super().parse_args(ctx, args)
        if extra and not ctx.resilient_parsing:
            raise UsageError(
                f"the argument {extra[0]} is one too many",
                f"Each parameter has its own flag, as in -p {extra[0]}."
                if "=" in extra[0]
                else "Name a pipeline as FILE:PIPELINE, and quote a value with spaces or a *.",
            )
        return extra

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Each format's stand under a heading of their own."""
        self._add_options()
        added = {f"{name.capitalize()} options": each for name, each in self._added.items()}
        theirs = {option for options in added.values() for option in options}
        own = [p for p in self.get_params(ctx) if isinstance(p, click.Option) and p not in theirs]
        for heading, options in {"Options": own, **added}.items():
            with formatter.section(heading):
                formatter.write_dl([row for p in options if (row := p.get_help_record(ctx))])

    def _add_options(self) -> None:
        from stepwell.cli.format_options import format_options

        if not self._added:
            self._added = format_options({flag for each in self.params for flag in each.opts})
            self.params += [option for options in self._added.values() for option in options]

    def invoke(self, ctx: click.Context) -> Any:
        ctx.params["param"] = (*ctx.params.pop("format_params", ()), *ctx.params["param"])
        return super().invoke(ctx)


detach_option = click.option(
    "--detach", is_flag=True, help="Print the run's id, and go on in the background."
)


@contextmanager
def traced_from(
    options: dict[str, Any],
    resumes: RunRecord | None = None,
    *,
    will_run: bool = False,
    checked: bool = True,
) -> Iterator["TracedPipeline"]:
    from stepwell.backends.registry import target_type
    from stepwell.config.settings import load_settings
    from stepwell.loading.locating import load, locate
    from stepwell.loading.request import Request
    from stepwell.runner.traced import trace

    params, labels = pairs(options["param"], "-p"), pairs(options["label"], "--label")
    target = locate(options["target"])
    settings = load_settings(target.root, options["profile"], options["store"], target_type)
    flags = {name: options[name] for name in ("no_cache", "refresh", "until", "jobs")}
    gc.freeze()  # so that a search of the heap for the project's functions passes over ours
    with project_output_to_stderr(), ExitStack() as tracing, ExitStack() as loading:
        if not will_run:
            from stepwell.execute.process.exit_handlers import second_import

            loading.enter_context(second_import(target.root, goes_on=False))
        given = options.get("format_options")
        pipeline, program = load(target, settings, params, given, will_run=will_run)
        public = {name: text for name, text in params.items() if is_public(name, text)}
        file, withheld = os.path.relpath(target.path, target.root), sorted(params.keys() - public)
        launch = Launch(file, target.pipeline, str(target.root), public, withheld, **flags)
        launch.options = program.format.given if program.format else {}
        request = Request(
            params,
            labels,
            options["experiment"],
            **flags,
            launch=launch,
            resumes=resumes,
            checked=checked,
        )
        traced = tracing.enter_context(trace(pipeline, program, settings, request))
        loading.close()
        yield traced


def launch(options: dict[str, Any], resumes: RunRecord | None = None) -> int:
    """Run, print the result, and give the exit status."""
    if options["detach"]:
        from stepwell.cli.detaching import detached

        return detached(lambda progress: _run(options, resumes, progress), options["as_json"])
    return _run(options, resumes, None)


def _run(options: dict[str, Any], resumes: RunRecord | None, progress: "Progress | None") -> int:
    from stepwell.reports.choose import choose_progress
    from stepwell.runner.running import run_traced

    with traced_from(options, resumes, will_run=True) as traced:
        done = run_traced(traced, progress or choose_progress())
        concluded = _conclude(traced, done)
    print_result(done, options["as_json"])
    return _EXITS.get(done.status, EXIT_FAILED) or (0 if concluded else EXIT_FAILED)


def print_result(run: "Run", as_json: bool) -> None:
    report = run.to_json()
    if as_json:
        say_json(report)
    elif isinstance(report["result"], str):
        print(report["result"])
    elif report["result"] is not None:
        say_json(report["result"])


def _conclude(traced: "TracedPipeline", done: "Run") -> bool:
    """Tell the pipeline's format, if it has one, how the run ended. False if that fails."""
    from stepwell.loading.mistakes import users_mistakes

    if kind := traced.program.format:
        try:
            with users_mistakes(traced.project, "ending the run"):
                kind.conclude(done)
        except StepwellError as error:
            show_error(error)
            return False
    return True
