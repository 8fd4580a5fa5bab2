"""After a random edit, each result is that of an uncached run, and no step runs needlessly."""

import pytest
from support.generated_projects import GeneratedProject

CASES = [(0, 3), pytest.param(1, 8, marks=pytest.mark.slow)]
CASES += (
    pytest.param(seed, 8, marks=[pytest.mark.slow, pytest.mark.long]) for seed in range(2, 13)
)


@pytest.mark.parametrize(("seed", "edits"), CASES)
def test_exactly_the_affected_steps_run(project, tmp_path, seed, edits):
    generated = GeneratedProject(seed)
    generated.write(project.root)
    original, first = generated.files(), project.run()
    for number in range(edits):
        edit = generated.edit()
        generated.write(project.root)
        report = project.run()
        uncached = project.run("--store", tmp_path / f"empty-{number}")
        assert report["result"] == uncached["result"], edit
        assert {
            name for name, status in report.statuses.items() if status == "ran"
        } == edit.affected
        piece = edit.description.rpartition(".")[2]
        for name in edit.affected:
            assert any(piece in subject for _, subject in report.reasons(name)), edit
    for name, text in original.items():
        project.write(name, text)
    back = project.run()
    assert set(back.statuses.values()) == {"reused"}
    assert back["result"] == first["result"]
