import os
import subprocess
import sys

import pytest
from engines.jobs import make_backend

from stepwell.backends.registry import target_type
from stepwell.backends.slurm import batch_script, sbatch_options
from stepwell.config.settings import load_settings
from stepwell.model.errors import UsageError


@pytest.fixture
def target(tmp_path):
    return lambda **keys: make_backend({"backend": "slurm", **keys}, tmp_path).target


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, []),
        ({"partition": ["a", "b"], "account": 41}, ["--partition=a,b", "--account=41"]),
        ({"qos": "low", "constraint": "a100|h100"}, ["--qos=low", "--constraint=a100|h100"]),
        (
            {"cpus": 1.5, "memory": "16g", "gpus": 2},
            ["--cpus-per-task=2", "--mem=16384M", "--gres=gpu:2"],
        ),
        ({"time": 90}, ["--time=90"]),
        ({"time": "1h30m"}, ["--time=90"]),
        ({"time": "10s"}, ["--time=1"]),
        ({"time": "2-01:30:00"}, ["--time=2-01:30:00"]),
        ({"gpus": 1, "options": ["--gres=gpu:a100:1"]}, ["--gres=gpu:a100:1"]),
        ({"gpus": 1, "options": {"gpus": "a100:1"}}, ["--gpus=a100:1"]),
        ({"gpus": 1, "options": ["--gres=scratch:5"]}, ["--gres=scratch:5,gpu:1"]),
        ({"gpus": 1, "options": "--partition gpu"}, ["--gres=gpu:1", "--partition", "gpu"]),
        ({"options": "--exclusive -C 'a b'"}, ["--exclusive", "-C", "a b"]),
        ({"options": ["--qos high", "--comment=a b"]}, ["--qos", "high", "--comment=a b"]),
        (
            {"options": {"mail_type": "END", "exclusive": True, "contiguous": False, "N": 1}},
            ["--mail-type=END", "--exclusive", "-N", "1"],
        ),
    ],
)
def test_keys_become_options(target, keys, expected):
    assert sbatch_options(target(**keys)) == expected


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--array=0-3"], "max_parallel"),
        ({"output": "x.log"}, "`logs`"),
        (["-Mother"], "SLURM_CLUSTERS"),
        ("--requeue", "by itself"),
        (["qos=high"], "isn't an option"),
        ("--comment 'open", "open quote"),
    ],
)
def test_options_that_would_break_the_run_are_refused(tmp_path, options, words):
    with pytest.raises(UsageError, match=words):
        make_backend({"backend": "slurm", "options": options}, tmp_path).check()


def test_a_time_that_is_none_is_refused(tmp_path):
    (tmp_path / "stepwell.yaml").write_text("compute: {gpu: {backend: slurm, time: soon}}")
    with pytest.raises(UsageError, match=r"can't be 'soon'\n.*like 1h30m or 1:30:00"):
        load_settings(tmp_path, None, None, target_type)


def test_check_says_where_to_run_without_slurm(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match=r"`sbatch`.*\n.*login node"):
        make_backend({"backend": "slurm"}, tmp_path).check()


def test_the_script_runs_the_setup_and_keeps_words_whole(target):
    words = ["a b", "$(id)", "it's", "dos\r\nline", ""]
    code = (
        "import os, sys; print([os.environ['STEPWELL_JOB_INDEX'], os.environ['X'], sys.argv[1:]])"
    )
    setup = ["export X=1\r\nX+=2", "X+=3"]
    script = batch_script(target(setup=setup), [sys.executable, "-c", code, *words], 1000, True)
    assert "\r\n" not in script
    env = os.environ | {"SLURM_ARRAY_TASK_ID": "7"}
    assert subprocess.check_output(["bash", "-c", script], env=env, text=True) == (
        f"{['1007', '123', words]}\n"
    )


def test_the_driver_cannot_vouch_for_variables_after_a_setup(tmp_path):
    assert make_backend({"backend": "slurm"}, tmp_path).inherits_env
    assert not make_backend({"backend": "slurm", "setup": "module load x"}, tmp_path).inherits_env
