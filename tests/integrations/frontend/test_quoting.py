import os
import subprocess

import pytest

from stepwell.integrations.frontend.quoting import fill_safely, parse_template
from stepwell.model.errors import StepwellError

NAME = "a b';touch ran;'\";touch ran;\"$(touch ran)`touch ran` * \\ $HOME {x,y} #é\\"


def filled(command, name=NAME, entrypoint=()):
    template = parse_template(command)
    return fill_safely(template, template.values(n=name), entrypoint)


@pytest.mark.parametrize("shell", ["/bin/sh", "/bin/bash"])
@pytest.mark.parametrize(
    "command",
    [
        "printf %s {n}",
        'printf %s "{n}"',
        "printf %s '{n}'",
        "true # it's a comment\nprintf %s {n}",
        'x={n}; (printf %s "$x") 2>&1',
        'printf %s "$(printf %s {n})"',
        'printf %s "`printf %s {n}`"',
        "printf %s x > {n}; test -f {n} && env printf %s ''{n}\"\"",
        "/bin/bash -c 'printf %s {n}'",
        "/bin/bash -c 'printf %s \"{n}\"'",
        "/bin/bash -c 'printf %s '{n}''",
        '/bin/bash -c "printf %s {n}"',
        "/bin/bash -c \"printf %s '{n}'\"",
        '/bin/bash -c "printf %s \\"{n}\\""',
        'env A=1 bash -eo pipefail -c "true $A && printf %s {n} | cat"',
        "sh -c 'printf %s \"$1\"' sh {n}",
        'sh -c "bash -c \'printf %s \\"{n}\\"\'"',
    ],
)
def test_a_name_arrives_whole_and_runs_nothing(tmp_path, shell, command):
    script, variables = filled(command)
    done = subprocess.run(
        [shell, "-c", script], env=os.environ | variables, cwd=tmp_path, capture_output=True
    )
    assert done.stdout.decode() == NAME, done.stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "command",
    [
        "eval cat {n}",
        "bash -c 'x={n}; eval cat $x'",
        "echo cat {n} | sh",
        "ssh host cat {n}",
        "su -c 'cat {n}'",
        "python -c \"open('{n}')\"",
        "awk /{n}/ list",
        "echo $(( {n} + 1 ))",
        "test -v {n}",
        "cat <<END\n{n}\nEND",
        "echo ${{x:-{n}}}",
        'bash -c "cat $(basename {n})"',
        'x={n}; bash -c "cat $x"',
        "$SHELL -c 'cat {n}'",
    ],
)
def test_only_a_plain_name_goes_into_what_may_be_code(command):
    with pytest.raises(StepwellError, match="may be run as code"):
        filled(command)
    assert filled(command, "é/a-1.csv") == (command.format(n="é/a-1.csv"), {})


def test_a_shell_that_is_the_entry_point_counts():
    assert filled("'cat {n}'", entrypoint=["sh", "-c"])[0] == "'cat \"${STEPWELL_NAME_0}\"'"


def test_a_subcommand_may_be_called_eval():
    assert filled("model eval {n}")[0] == 'model eval "${STEPWELL_NAME_0}"'
