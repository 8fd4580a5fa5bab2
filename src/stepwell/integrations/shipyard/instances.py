"""This module has what a `multi_instance` task adds: its nodes' variables, and its MPI command."""

import os

from stepwell.authoring.context import TaskScope
from stepwell.integrations.shipyard import schema
from stepwell.integrations.shipyard.recipe import Instances
from stepwell.model.nodes import HOSTS_VARIABLE, WITHOUT_DISPLAYS

# These differ from run to run, and the shell fills them in.
_HOSTS, _COUNT, _SHARE = "$STEPWELL_MPI_HOSTS", "$STEPWELL_MPI_NODES", "$STEPWELL_MPI_SHARE"
_LOOPBACK = "127.0.0.1"


def instances_of(written: schema.MultiInstance, count: int) -> Instances:
    """Work out a task's part of the recipe. It has `count` nodes."""
    return Instances(
        count=count,
        coordination=(written.coordination_command or "").strip(),
        before=(written.pre_execution_command or "").strip(),
        launcher=_launcher(written.mpi) if written.mpi else "",
    )


def _launcher(mpi: schema.Mpi) -> str:
    words = [mpi.executable_path or "mpirun", *mpi.options]
    is_open_mpi = mpi.runtime == "openmpi"
    if (each := mpi.processes_per_node) is not None:
        each = each if isinstance(each, int) else f"$({each})"
        # Several nodes may share a machine, which MPI takes for one host.
        total, per_host = f"$(({_COUNT} * {each}))", f"$(({_SHARE} * {each}))"
        if is_open_mpi:
            words.append(f"--oversubscribe -host {_HOSTS} -np {total} --map-by ppr:{per_host}:node")
        else:
            flag = "-perhost" if mpi.runtime.startswith("intelmpi") else "-ppn"
            words.append(f"-hosts {_HOSTS} -np {total} {flag} {per_host}")
    return " ".join(words + ["--allow-run-as-root"] * is_open_mpi)


def node_variables(instances: Instances, scope: TaskScope, shared: str) -> dict[str, str]:
    """Give Azure Batch's variables for a node. In one container, all nodes are that one."""
    with scope.unwatched():
        is_spread = "nodes" in scope.resources
        hosts = (
            os.environ[HOSTS_VARIABLE].split(",") if is_spread else [_LOOPBACK] * instances.count
        )
    machines = list(dict.fromkeys(hosts))
    return {
        "AZ_BATCH_HOST_LIST": ",".join(hosts),
        "AZ_BATCH_NODE_LIST": ";".join(hosts),
        "AZ_BATCH_MASTER_NODE": f"{hosts[0]}:6000",
        "AZ_BATCH_IS_CURRENT_NODE_MASTER": str(not scope.node_rank).lower(),
        "AZ_BATCH_TASK_SHARED_DIR": shared,
        "CCP_NODES": " ".join([str(len(hosts)), *(f"{host} 1" for host in hosts)]),
        _HOSTS[1:]: ",".join(machines) if len(machines) > 1 else "localhost",
        _COUNT[1:]: str(len(hosts)),
        _SHARE[1:]: str(max(map(hosts.count, machines))),
        **WITHOUT_DISPLAYS,
        # Open MPI would otherwise go by the allocation's names, and not by these addresses.
        **({"OMPI_MCA_ras": "^slurm"} if len(machines) == 1 else {}),
    }
