"""This is what stays the same from the start of a run or a plan to its end."""

from dataclasses import dataclass

from stepwell.config.layout import step_folder
from stepwell.config.settings import target_of
from stepwell.jobs.targets import ComputeTarget
from stepwell.model.graph import Node
from stepwell.model.names import new_run_id
from stepwell.model.secrecy import blank, secret_values
from stepwell.reuse.current import CurrentState
from stepwell.reuse.tasks import Call
from stepwell.runner.traced import TracedPipeline
from stepwell.store.store import INTERNAL, Store


class Placement:
    """It says where each node runs. An exported task has its own, as its platform has chosen."""

    def __init__(self, traced: TracedPipeline) -> None:
        self._traced = traced

    def target_name(self, node: Node) -> str:
        return target_of(node.options, self._traced.settings, node.where)

    def target(self, node: Node) -> ComputeTarget | None:
        """Give a step's target. Other nodes have none, as they stay on the driver's machine."""
        if not node.is_step:
            return None
        function = self._traced.program.function(node.callee)
        return self._traced.sites.for_step(self.target_name(node), function)

    def place(self, call: Call, target: ComputeTarget, store: Store) -> None:
        """Tell a call its resources, and what the decider can see of the place where it runs."""
        call.resources = target.config.resources()
        call.visibility = target.visibility(store, self._traced.program, call.function)


@dataclass(frozen=True)
class RunSetup:
    """It holds the fixed facts of one run. What changes as the run goes on is in `RunGraph`."""

    traced: TracedPipeline
    store: Store
    run_id: str
    labels: dict[str, str]  # Secrets are blanked in these. Steps get the labels as they were given.
    current: CurrentState
    placement: Placement

    def folder(self, node: Node) -> str:
        """Give the node's folder in the store."""
        return step_folder(
            self.traced.settings.layout,
            INTERNAL,
            experiment=self.traced.experiment,
            run_id=self.run_id,
            step_id=node.id,
            step_name=node.name,
        )


def set_up(
    traced: TracedPipeline, store: Store, run_id: str = "", placement: Placement | None = None
) -> RunSetup:
    """Work out a run's fixed facts. Only an exported task is told its run's id and placement."""
    program, request, secrets = traced.program, traced.request, secret_values()
    return RunSetup(
        traced,
        store,
        run_id or (request.resumes.id if request.resumes else new_run_id()),
        {key: blank(text, secrets, key) for key, text in request.labels.items()},
        CurrentState(store, traced.project, program.import_reads, traced.anonymous, program.states),
        placement or Placement(traced),
    )
