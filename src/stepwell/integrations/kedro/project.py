"""An opened Kedro project: its session, catalog, hooks and chosen nodes."""

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from stepwell.fingerprint.settings import settings_made
from stepwell.integrations.kedro import credentials
from stepwell.integrations.kedro.choice import FILTERS, Choice, chosen_nodes, nested_params
from stepwell.integrations.kedro.entries import Entry, config_of, read_entry, state_of
from stepwell.integrations.kedro.hooks import Hooks
from stepwell.integrations.kedro.start_up import StartUp
from stepwell.model.errors import UsageError
from stepwell.model.names import suggest
from stepwell.model.urls import is_url

_TELEMETRY_PLUGIN = "kedro-telemetry"
_USUAL_CONFIGURATION = ("catalog", "credentials", "globals", "logging", "parameters")
_metadata: Any = None  # Kedro keeps a project in globals, so a process has just one


def bootstrap(path: Path) -> None:
    global _metadata
    os.environ["KEDRO_DISABLE_TELEMETRY"] = "1"  # also for sessions that nodes start
    os.chdir(path)  # importing Kedro reads conf/logging.yml from here
    from kedro.framework.startup import bootstrap_project

    _metadata = bootstrap_project(path)


class KedroProject:
    """Does what `KedroSession.run` does before it turns to a runner.

    `again` is for a process other than the driver, which has already found the choice to be valid.
    """

    def __init__(self, choice: Choice, *, again: bool = False) -> None:
        from kedro.framework.project import pipelines, settings

        self.choice, self.again = choice, again
        self.path: Path = _metadata.project_path
        self.is_copy = not (os.path.exists(choice.origin) and self.path.samefile(choice.origin))
        self.registry_file = str(
            _metadata.source_dir / _metadata.package_name / "pipeline_registry.py"
        )
        self._entries: dict[str, Entry] = {}
        with settings_made() as self._library_settings:
            self.session = self._create_session(settings)
            self.run_id: str = self.session.session_id
            self.hook_manager = self.session._hook_manager
            self.hook_manager.set_blocked(_TELEMETRY_PLUGIN)
            self.hooks = Hooks(self.hook_manager)
            self.start_up = StartUp(self.hook_manager, self.hooks, self.path)
            self.hook_manager.register(_first_hooks(self), "stepwell")
            self.context = self.session.load_context()
            self.registered = dict(pipelines)
            self.pipeline = chosen_nodes(self.registered, choice)
            self.context._pipelines_to_validate = choice.pipelines
            self.catalog = self.context._get_catalog(
                catalog_class=settings.DATA_CATALOG_CLASS,
                save_version=self.run_id,
                load_versions=choice.load_versions,
            )

    def _create_session(self, settings: Any) -> Any:
        from kedro.framework.session import KedroSession

        choice = self.choice
        source = choice.conf_source or str(settings.CONF_SOURCE)
        self._conf = [self.path / source, self.path / settings.CONF_SOURCE]
        default_env = settings.CONFIG_LOADER_ARGS.get("default_run_env")
        if self.again and default_env and self._conf[0].is_dir():
            (self._conf[0] / default_env).mkdir(exist_ok=True)  # git usually ignores it
        if choice.env and self._conf[0].is_dir() and not (self._conf[0] / choice.env).is_dir():
            known = sorted(each.name for each in self._conf[0].iterdir() if each.is_dir())
            hint = suggest(choice.env, known, "environments")
            raise UsageError(f"{source} has no environment '{choice.env}'", hint)
        self._runtime_params = nested_params(choice.params)
        kind = getattr(settings, "SESSION_CLASS", KedroSession)
        return (kind if issubclass(kind, KedroSession) else KedroSession).create(
            project_path=self.path,
            env=choice.env,
            runtime_params=self._runtime_params,
            conf_source=source if is_url(source) else str(self._conf[0]),
        )

    def adapt(self, context: Any) -> None:
        """Before the project's own hooks see the context."""
        loader = context.config_loader
        credentials.declare_files(self._conf, loader)
        if read := getattr(loader, "_read_dir_configs", None):
            # Kedro merges files in the order of a set, which differs from process to process.
            loader._read_dir_configs = lambda *args, **kw: dict(sorted(read(*args, **kw).items()))
        find = context._get_config_credentials

        def found() -> Any:
            known = credentials.JobCredentials(find()) if self.again else find()
            credentials.declare(known)
            return known

        context._get_config_credentials = found

    def begin(self) -> None:
        with settings_made() as made:
            self.hook_manager.hook.before_pipeline_run(**self.about_the_run)
        self._library_settings |= made

    @property
    def library_settings(self) -> dict[str, str]:
        """Digests of the seeds and options that hooks and the registry have set."""
        return dict(sorted(self._library_settings.items()))

    @cached_property
    def other_configuration(self) -> dict[str, object]:
        """What the project adds, such as `spark`. A hook may hand it to a library for any node."""
        from kedro.config import MissingConfigException
        from kedro.framework.project import settings

        found = {}
        for name in settings.CONFIG_LOADER_ARGS.get("config_patterns") or ():
            if name not in _USUAL_CONFIGURATION:
                with suppress(MissingConfigException):
                    found[name] = self.context.config_loader[name]
        return found

    def entry(self, name: str) -> Entry:
        if name not in self._entries:
            self._entries[name] = read_entry(self.catalog, name, self.path)
        return self._entries[name]

    def holds(self, entry: Entry) -> bool:
        """Whether its data lies in the project, and so is stored and shipped."""
        return entry.path is not None and self.path in entry.path.parents

    @cached_property
    def whole_catalog(self) -> object:
        """For hooks that may load anything. The code of a class that they load is watched."""
        catalog, resolver = self.catalog, self.catalog.config_resolver
        entries = {
            name: config_of(catalog, name) or state_of(catalog[name]) for name in sorted(catalog)
        }
        return entries, [resolver._get_pattern_config(each) for each in resolver.list_patterns()]

    @cached_property
    def about_the_run(self) -> dict[str, Any]:
        from kedro import __version__

        choice = self.choice
        filters = {theirs: choice.filters.get(ours, []) for ours, theirs in FILTERS.items()}
        run_params = {
            "run_id": self.run_id,
            "project_path": self.path.as_posix(),
            "env": self.context.env,
            "kedro_version": __version__,
            "namespaces": filters.pop("node_namespaces"),
            **filters,
            "load_versions": choice.load_versions,
            "runtime_params": self._runtime_params,
            "pipeline_names": choice.pipelines,
            "pipeline_name": choice.pipelines[0],  # as early versions of Kedro 1 call it
            "runner": "stepwell",
            "only_missing_outputs": False,
        }
        return {"run_params": run_params, "pipeline": self.pipeline, "catalog": self.catalog}


def _first_hooks(project: KedroProject) -> object:
    from kedro.framework.hooks import hook_impl

    class FirstHooks:
        @hook_impl(tryfirst=True)  # type: ignore[untyped-decorator]
        def after_context_created(self, context: Any) -> None:
            project.adapt(context)

    return FirstHooks()
