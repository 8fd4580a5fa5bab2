"""A placeholder gives its value as it is, wherever it stands in a command."""

import subprocess

import pytest

from stepwell.authoring.command import compile_template

VALUE = """-a  b* $(false) `false` '"\\ ${HOME} #é"""


@pytest.mark.parametrize("shell", ["sh", "bash"])
@pytest.mark.parametrize(
    ("template", "printed"),
    [
        ("printf [%s] {x} {x}.csv", "[V][V.csv]"),
        ("""printf [%s] "<{x}>" '<{x}>'""", "[<V>][<V>]"),
        ("""printf [%s] "$(printf %s {x})" "it's" {x}""", "[V][it's][V]"),
        ("# it's a comment\r\nprintf [%s] {x}", "[V]"),
        ("cat <<END\nit's {x}\nEND\nprintf [%s] {x}", "it's V\n[V]"),
        ("y=1; printf [%s] '{{x}}' ${y} ${{y}} {x} $#", "[{x}][1][1][V][0]"),
    ],
)
def test_a_value_is_one_literal_word(shell, template, printed):
    script = compile_template(template)
    output = subprocess.check_output([shell, "-c", script.text, "name", VALUE], text=True)
    assert output == printed.replace("V", VALUE)


def test_placeholders_and_variables_are_found():
    script = compile_template("run {b} {a} {b} $MODE ${LEVEL:-1} $PWD; printenv TOKEN")
    assert script.placeholders == ("b", "a")
    assert script.variables == ("LEVEL", "MODE", "TOKEN")
