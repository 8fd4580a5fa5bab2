import subprocess
import sys

import pytest

from stepwell.backends.images import parse_reference, under_init
from stepwell.model.errors import UsageError

DIGEST = "sha256:" + "a" * 64


@pytest.mark.parametrize(
    ("written", "parts"),
    [
        ("python", ("python", "docker.io", "library/python", "latest", "")),
        ("team/train:7", ("team/train", "docker.io", "team/train", "7", "")),
        ("host:5000/a/b:v1.2", ("host:5000/a/b", "host:5000", "a/b", "v1.2", "")),
        (f"r.example/a:1@{DIGEST}", ("r.example/a", "r.example", "a", "1", DIGEST)),
        (DIGEST, ("", "localhost", "", "", DIGEST)),
    ],
)
def test_the_parts_of_a_name(written, parts):
    assert parse_reference(written) == parts


@pytest.mark.parametrize("written", ["", "Train", "--privileged", "a b", "https://r.example/a"])
def test_what_is_no_name(written):
    with pytest.raises(UsageError, match="isn't the name of an image"):
        parse_reference(written)


@pytest.mark.parametrize(("code", "status"), [("os._exit(7)", 7), ("os.kill(os.getpid(), 9)", 137)])
def test_the_init_ends_as_its_job_does(code, status):
    command = [sys.executable, *under_init(["-c", f"import os, stepwell; {code}"])]
    assert subprocess.run(command).returncode == status
