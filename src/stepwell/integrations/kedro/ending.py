"""What is left to do in the driver once a Kedro project's run has ended."""

from typing import Any

from stepwell.integrations.kedro.project import KedroProject
from stepwell.integrations.kedro.versions import make_latest, saved_versions
from stepwell.model.errors import StepwellError
from stepwell.reports.runs import Run


def conclude(project: KedroProject, run: Run) -> None:
    _bring_versions_forward(project, run)
    hook = project.hook_manager.hook
    if run.status != "succeeded":
        causes = "; ".join(f"{step.id}: {step.error}" for step in run.steps if step.error)
        error = StepwellError(causes or f"the run ended as {run.status}")
        hook.on_pipeline_error(error=error, **project.about_the_run)
    elif hook.after_pipeline_run.get_hookimpls():
        hook.after_pipeline_run(run_result=_outputs(project, run), **project.about_the_run)
    project.session.close()


def _bring_versions_forward(project: KedroProject, run: Run) -> None:
    reused = {step.name: step for step in run.steps if step.status == "reused"}
    for node in project.pipeline.nodes:
        for name in node.outputs if node.name in reused else ():
            entry = project.entry(name)
            is_kept = entry.versioned and entry.hands_on_its_file and project.holds(entry)
            has_others = entry.path and is_kept and len(saved_versions(entry.path)) > 1
            if entry.path and has_others and (saved := reused[node.name].result[name]):
                make_latest(saved, entry.path)


def _outputs(project: KedroProject, run: Run) -> dict[str, Any]:
    """The datasets that no node takes, with those in memory filled."""
    steps, outputs = {step.name: step for step in run.steps}, {}
    free = project.pipeline.outputs()
    for node in project.pipeline.nodes:
        for name in free.intersection(node.outputs) if node.name in steps else ():
            outputs[name] = project.catalog.get(name, fallback_to_runtime_pattern=True)
            if project.entry(name).in_memory and steps[node.name].result[name] is not None:
                outputs[name].save(steps[node.name].result[name])
    return outputs
