"""A placeholder gives its value as it is, wherever it stands in a command."""

import subprocess

import pytest

from stepwell.authoring.command import compile_template
from stepwell.model.errors import UsageError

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
        ("cat <<END\n$(printf [%s] {x} '{x}')\nEND", "[V][V]\n"),
        ("cat <<1; cat <<'B'\n[{x}]\n1\nit's\nB\nprintf [%s] {x}", "[V]\nit's\n[V]"),
        ("""printf [%s] "$(case a in a) printf [%s] {x};; esac)\"""", "[[V]]"),
        ("true;# it's a comment\nprintf [%s] {x}", "[V]"),
        ("""printf [%s] "`printf '%s\\\\\\\\' '{x}'`\"""", "[V\\]"),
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


def test_a_value_is_one_word_in_a_test_of_bash():
    script = compile_template("""[[ '{x}' = "{x}" && {x} = "$(printf %s {x})" ]]""")
    assert subprocess.run(["bash", "-c", script.text, "name", VALUE]).returncode == 0


@pytest.mark.parametrize("delimiter", ["END", "1"])
def test_a_placeholder_in_a_quoted_here_document_is_refused(delimiter):
    with pytest.raises(UsageError, match="quoted here-document"):
        compile_template(f"cat <<'{delimiter}'\n{{x}}\n{delimiter}")
