"""A command fails when any part of it fails, and otherwise does what the shell alone does."""

import shutil
import subprocess
import sys

import pytest

from stepwell.authoring.strict_shell import strict
from stepwell.model.errors import StepwellError

SHELLS = [
    shell
    for shell in (["/bin/sh"], ["bash", "--posix"], ["busybox", "sh"])
    if shutil.which(shell[0])
]
PYTHON = f"{sys.executable} -ISc"

FAILING = {
    "sh -c 'exit 3' | sort": 3,
    "echo a | sh -c 'exit 3' | cat | cat": 3,
    "sh -c 'exit 3' | sh -c 'exit 4' | cat": 4,
    "sh -c 'exit 3' |\n  # why\n  cat": 3,
    "sh -c 'exit 3' | head -n 1": 3,
    "sh -c 'seq 100000; exit 3' | sort | head -n 1 >/dev/null": 3,
    "sh -c 'kill -9 $$' | cat": 137,
    "no-such-program | cat": 127,
    "sh -c 'echo a; exit 3' | grep -v b >rows && echo on": 3,
    "sh -c 'echo a; exit 3' | grep -v b >rows || exit 4": 4,
    "grep a missing >rows && echo on": 2,
    "false": 1,
    "! true": 1,
    "sh -c 'exit 141'": 141,
    "sh -c 'exit 3' && echo on": 3,
    "true && sh -c 'exit 3' && echo on": 3,
    "false || sh -c 'exit 3'": 3,
    "[ -d . ] && sh -c 'exit 3'": 3,
    "(false; echo on)": 1,
    "{ false; echo on; } | cat": 1,
    "for n in 1 2; do false; echo on; done": 1,
    "echo a | while read -r n; do false; echo on; done": 1,
    "if true; then false | cat; echo on; fi": 1,
    "case a in a | b) false; echo on;; esac": 1,
    "f() { false; echo on; }; f": 1,
    "f() { false; }; f || :; f": 1,
    "x=$(sh -c 'exit 3' | wc -l)": 3,
    "x=`false | wc -l`": 1,
    "export x=$(false)": 1,
    ': "$(false | wc -l)"': 1,
    "echo $(false) | cat >/dev/null": 1,
    "for n in $(false); do :; done": 1,
    "cat <<END >/dev/null\n$(false | cat)\nEND": 1,
    "cat <<END | sh | cat\nexit 3\nEND": 3,
    "sh -c 'exit 3' & true & wait": 3,
    'for n in 0 3 0; do sh -c "exit $n" | cat & done\nwait': 3,
    "sh -c 'exit 3' & a=$!; true & wait $a $!": 3,
    "sh -c 'exit 3' & a=$!; true & all=\"$a $!\"; wait $all": 3,
    "for n in 1 2; do sh -c 'exit 3' && break; sleep 0; done": 3,
    "n=0; while [ $n != 2 ]; do false | cat && break; n=$((n + 1)); done >log": 1,
    "for n in 1 2; do for m in 1 2; do false && break; done; true && break; done": 1,
    "sh -c 'exit 3' & a=$!; sleep 30 & kill $!; wait $a $!": 3,
    "sh -c 'exit 3' & job=$!; sleep 30 & kill $!; wait $job": 3,
    "set -- +e; false": 1,
    "set +e; false; set -e; false | cat": 1,
    "IFS=,; set -u; sh -c 'exit 3' | cat": 3,
    "exec 9>/dev/null 8>/dev/null; sh -c 'exit 3' | cat": 3,
}

UNCHANGED = [
    "yes | head -n 1",
    "seq 100000 | sort -r | cat | head -n 1",
    'x=$(yes | head -n 1); echo "$x $(yes | head -n 1)" `yes | head -n 1`',
    "for n in 1 2; do yes $n | head -n 1; echo next; done",
    "{ yes; echo went on >log; } | head -n 1; cat log",
    "f() { yes; echo went on >log; }; f | head -n 1; cat log",
    "while :; do echo y; done | head -n 1",
    "yes | head -n 1 && echo on",
    "set -eu; yes | head -n 1; [ -f x ] && echo on",
    f"{PYTHON} 'while True: print(1)' | cut -c1 | head -n 1",
    "if yes | grep -q y; then echo found; fi",
    "if sh -c 'echo error; exit 1' | grep -q error; then echo found; fi",
    'for n in 2 1 0; do sh -c "exit $n" && break; echo again; done',
    'for n in 1 2; do sh -c "exit $n" && break; :; done || :; for n in 1; do : && break; done',
    "for n in 1 2; do [ -f $n ] && break; echo $n; done",
    "set -eu; none=; true & wait $none; true & wait $! >log",
    "set +e; for n in 1 2; do false && break; :; done",
    "cat <<END\na \\\nEND\nb\nEND",
    "false || echo other; false && echo a || echo b; ! false; ! echo a | grep b",
    "{ false; echo on; } || echo other",
    "f() { false; echo on; return 2; }; if f; then echo a; else echo b $?; fi; x=$(f) || echo $x",
    "f() { [ -f x ] && echo on; }; f || echo no",
    "[ -f x ] && echo a; command -v nothing && echo b; echo a | grep -q b && echo c",
    "flag=false; $flag && echo a; { [ -f x ] || [ -f y ]; } && echo b",
    "for n in 1 2; do [ $n = 1 ] && echo $n; done | sort",
    'echo "$([ -f x ] && echo --resume)" $(false || echo other)',
    "sh -c 'exit 3'\nstatus=$?; echo $status",
    "false; if [ $? -ne 0 ]; then echo handled; fi",
    "sh -c 'exit 3' || echo $? | cat",
    "set +e; false; false | cat; echo $(false) on",
    "echo 'false; x=1' >settings; . ./settings; echo $x",
    "n=0; until [ $n = 2 ]; do n=$((n + (1 | 0))); done; echo $n",
    "printf 'a\\nb\\n' | while read -r n; do [ $n = a ] && continue; echo $n; break; done",
    'echo \'a | b\' "c | d" e\\|f ${x:-g|h} "${x:-"i|j"}" a#b # k | l',
    "cat <<'END' | tr a b; cat <<-END | cat\n$(a | it's\nEND\n\tit's \"$(echo c | cat)\n\tEND",
    "echo $(case a in (a) echo b | cat;; esac) $( (echo c) | cat ) `echo \\`echo d | cat\\``",
    "case a in\n  b) ;;\n  *) echo c | cat\nesac",
    "exec 9>&1; x=$({ echo a >&9; echo b; } | cat); echo $x",
    "{ echo a >&2; } 2>&1 | cat >file; <file cat | \\\n cat",
    "sleep 30 & kill $!; wait",
    "sleep 30 & server=$!; kill $server; wait $server 2>/dev/null",
    "true & (true & wait); wait",
    "trap 'echo bye' EXIT; cd /; x=1; echo if done } | cat; echo $x $PWD",
    "if true; then (echo a) fi; for n\nin 1\ndo echo $n; done",
]


def run(shell, script, folder):
    done = subprocess.run([*shell, "-c", script], cwd=folder, capture_output=True, text=True)
    return done.returncode, done.stdout


@pytest.mark.parametrize(("script", "status"), FAILING.items())
def test_a_failure_ends_the_script(script, status, tmp_path):
    for shell in SHELLS:
        for whole in (script, f"{script}\necho later"):
            assert run(shell, strict(whole), tmp_path) == (status, ""), shell


@pytest.mark.parametrize("script", UNCHANGED)
def test_other_scripts_keep_their_meaning(script, tmp_path):
    whole = f"{script}\necho later"
    for shell in SHELLS:
        status, printed = run(shell, strict(whole), tmp_path)
        assert (status, printed) == run(shell, whole, tmp_path), shell
        assert status == 0 and "later" in printed


@pytest.mark.parametrize("shell", SHELLS)
def test_a_script_can_act_on_a_failed_pipe(shell, tmp_path):
    script = "false | cat || echo a; if false | cat; then echo b; fi; ! false | cat"
    assert run(shell, strict(script), tmp_path) == (0, "a\n")


@pytest.mark.parametrize("script", ["[ -f x ] && :", "while read -r n; do :; done <x; echo later"])
def test_a_last_answer_and_a_missing_input_fail(script, tmp_path):
    for shell in SHELLS:
        status, printed = run(shell, strict(script), tmp_path)
        assert status and not printed


def test_what_bash_adds_keeps_its_meaning(tmp_path):
    script = """
        a=(1 "2 | 3"); function f { echo "${a[1]}" | cat; }; f
        [[ a =~ (a|b) || -f x ]] && echo b
        for ((n = 0; n < 2; n++)); do cat <<<$n | cat; done
        ((n > 5)) && echo never
        cat <(echo c | cat) &>file; echo "$(<file)"
        set -o pipefail; yes | head -n 1
    """
    assert run(["bash"], strict(script), tmp_path) == (0, "2 | 3\nb\n0\n1\nc\ny\n")


def test_the_log_names_the_line():
    script = strict("true\necho a | grep b | wc -l\ntrue")
    done = subprocess.run(["/bin/sh", "-c", script], capture_output=True, text=True)
    assert done.stderr == "line 2 (echo | grep | wc) failed with status 1\n"


@pytest.mark.parametrize("script", ["true\necho 'a", "true\nif true; then :", "true\n| cat"])
def test_broken_syntax_is_refused(script):
    with pytest.raises(StepwellError, match="line 2 of the command isn't valid shell"):
        strict(script)
