"""A random edit changes the fingerprints of exactly the steps whose results it changes."""

import importlib

import pytest
from support.code_sandbox import reader_for, sandbox
from support.generated_projects import GeneratedProject


def survey(root, project):
    with sandbox(root, project.files()) as sandboxed:
        pipeline = importlib.import_module("pipeline")
        reader = reader_for(sandboxed)
        digests = {name: reader.fingerprint(getattr(pipeline, name)) for name in project.steps}
        assert not any(each.uncheckable for each in digests.values())
        return {name: each.parts for name, each in digests.items()}, pipeline.main()


SEEDS = [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 20))]
SEEDS += (pytest.param(n, marks=[pytest.mark.slow, pytest.mark.long]) for n in range(20, 150))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_fingerprint_changes_exactly_when_the_result_does(tmp_path, seed):
    project = GeneratedProject(seed)
    digests, results = survey(tmp_path / "0", project)
    for turn in range(1, 9):
        edit = project.edit()
        new_digests, new_results = survey(tmp_path / str(turn), project)
        assert {name for name in results if results[name] != new_results[name]} == edit.affected
        assert {name for name in digests if digests[name] != new_digests[name]} == edit.affected, (
            edit
        )
        digests, results = new_digests, new_results
