"""Multi-instance tasks, under real Open MPI."""

import pytest

pytestmark = pytest.mark.slow

JOB = """
job_specifications:
- id: solve
  auto_scratch: true
  tasks:
  - id: prepare
    command: echo mesh > $AZ_BATCH_TASK_DIR/auto_scratch/mesh
  - id: ranks
    depends_on: [prepare]
    multi_instance:
      num_instances: %s
      coordination_command: touch ../auto_scratch/up-$AZ_BATCH_IS_CURRENT_NODE_MASTER
      pre_execution_command: export SOLVER=fast; ls $AZ_BATCH_TASK_DIR/auto_scratch > seen
      mpi: {runtime: openmpi, processes_per_node: %s, options: [-x SOLVER]}
    command: sh -c 'echo $SOLVER $OMPI_COMM_WORLD_SIZE > rank-$OMPI_COMM_WORLD_RANK'
"""


@pytest.mark.parametrize(("instances", "each"), [("2", "2"), ("pool_current_dedicated", "echo 2")])
def test_every_node_coordinates_and_then_the_first_starts_mpi(project, instances, each):
    project.write("jobs.yaml", JOB % (instances, each))
    project.write("stepwell.yaml", "compute: {solve: {nodes: 2}}" if "pool" in instances else "")
    report = project.run(target="jobs.yaml")
    assert "[rank" not in project.cli("logs", "latest", "prepare").stdout
    assert project.cli("get", "latest", "ranks", "seen").stdout == "mesh\nup-false\nup-true\n"
    assert project.cli("get", "latest", "ranks", "rank-3").stdout == "fast 4\n"
    assert report.step("ranks").get("notes") is None


def test_a_failed_coordination_fails_the_task(project):
    failing = "coordination_command: $AZ_BATCH_IS_CURRENT_NODE_MASTER && touch"
    project.write("jobs.yaml", (JOB % (2, 1)).replace("coordination_command: touch", failing))
    error = project.run(target="jobs.yaml", code=1).step("ranks")["error"]
    assert error["message"] == "on rank 1: the command exited with status 1"
