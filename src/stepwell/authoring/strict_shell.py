"""This module adds checks to a script, so that it fails if any line or program of a pipe fails.

`set -e -o pipefail` wouldn't do. dash lacks `pipefail`, and together they fail `yes | head`,
change the meaning of sourced files, and miss `a && b`, `echo $(a)` and `a & wait`.
The checks are plain POSIX and add no lines, so the shell's own messages keep their line numbers.
"""

import re

from stepwell.authoring.shell_syntax import Pipe, ShellBlock, ShellCommand, ShellParser, Statement

# `asking` is set in a function whose status the script tests, `lax` after `set +e`, and `piped`
# where the output goes to a program that may stop reading. A status of 141 stands for SIGPIPE.
_VARIABLES = "@asking= @lax= @piped= @jobs= @tried=0;"
_FUNCTIONS = {
    "@check": """{
        case $1:$@piped:$@asking$@lax in 0:* | 141:1:*) return 0;; *:*:?*) return $1;; esac;
        [ -z "${2-}" ] || echo "$2 failed with status $1" >&2; exit $1; }""",
    "@pass": '{ [ -z "$@asking$@lax" ] || return $1; }',
    "@ask": "{ @asking=1$@asking; return $1; }",
    "@answer": "{ @asking=${@asking#1}; return $1; }",
    "@feed": "{ @piped=1; return $1; }",
    # A subshell can't end the script, but it can signal it.
    "@abort": '{ [ -n "$@asking$@lax" ] || kill -s USR2 $$; return $1; }',
    # It reads `position:status` for each failure, and gives the last one that isn't excused.
    "@pipe": """(
        IFS=' '; failed=; last=0; status=0;
        while read -r each; do failed="$failed $each"; done;
        for each in $failed; do
            at=${each%:*};
            case "$failed " in *" $at:141 "*) [ $at = $1 ] || continue;; esac;
            [ $at -lt $last ] || { last=$at; status=${each#*:}; };
        done; exit $status )""",
    # They bring the status of an attempt to the end of its loop.
    "@try": "{ @tried=$1; return $1; }",
    "@give_up": "{ set -- $1 $@tried; @tried=0; [ $1 = 0 ] || return $1; return $2; }",
    # Of several jobs, the shell's own `wait` gives only the status of the last.
    "@each": """{
        shift; @status=0; [ $# != 0 ] || wait;
        for @job; do wait "$@job" || { @job=$?; case $@status in 0 | 143) @status=$@job;; esac; };
        done; return $@status; }""",
    # A job that the script itself has ended by SIGTERM, such as a server, hasn't failed.
    "@stopped": "{ [ $1 = 143 ] || return $1; }",
    "@wait": """{
        @status=0;
        while [ -n "$@jobs" ]; do wait "${@jobs%%,*}" || @status=$?; @jobs=${@jobs#*,}; done;
        wait; return $@status; }""",
}
# Their status is an answer, so before `&&` they are a condition and no failure.
_QUESTIONS = re.compile(
    r"(\[\[?|test|[efz]?grep|rg|cmp|diff|which|type|hash|pgrep|command -[vV]|kill -0)( |$)"
)
_STOPS_READING = re.compile(
    r"\b(head|read)\b|grep\b.*\s-(\w*[qm]|-quiet|-max)|\bsed\b.*[\d/ ;]q\b|awk\b.*\bexit\b", re.S
)
# These end by SIGPIPE. Others may report a closed pipe as an error, as Python does.
_ENDS_BY_SIGPIPE = {
    *("awk", "cat", "cut", "echo", "find", "grep", "gzip", "head", "ls", "printf", "sed", "seq"),
    *("shuf", "sort", "tail", "tee", "tr", "uniq", "yes", "zcat"),
}
_TESTS_THE_STATUS = re.compile(r"""((if|local|export|case|test|\[\[?)\s+)*(\w+=)?"?\$\{?\?""")


def strict(script: str) -> str:
    """Return the script with its checks."""
    return _CheckInserter(script).text()


def _is_question(pipe: Pipe) -> bool:
    """Tell whether only an answer is wanted of a pipe. A `grep` whose output is used filters."""
    last = pipe.commands[-1]
    if not _QUESTIONS.match(" ".join([last.program, *last.words[1:2]])):
        return False
    is_quiet = any(re.fullmatch(r"-\w*q\w*|--quiet|--silent", word) for word in last.words)
    if is_quiet or last.output == "/dev/null" or last.program == "cmp":
        return True
    return not last.output and len(pipe.commands) == 1


class _CheckInserter:
    """This class works out the text to insert into one script.

    A part is `tested` if the script itself acts on its status, and then it isn't checked.
    It is `final` if its status becomes that of the script or of a function.
    """

    def __init__(self, script: str) -> None:
        self._script = script
        self._insertions: list[tuple[int, str]] = []
        parser = ShellParser(script)
        self._functions = {command.defines for command in parser.commands} - {""}
        # A script that kills jobs or waits for certain ones looks after them itself.
        control = {tuple(c.words) for c in parser.commands if c.program in ("wait", "kill")}
        self._follows_jobs = control == {("wait",)}
        self._kills = any(words[0] != "wait" for words in control)
        free = [n for n in "9876543" if not re.search(rf"{n}[<>]|&{n}", script)]
        self._statuses, self._output = [*free, "8", "9"][:2]
        self._attempts: set[int] = set()  # A loop tries the pipes that start here again.
        last = parser.script.statements[-1:]
        self._last_pipe = last[0][-1] if last else None
        self._block(parser.script, tested=False, final=True)

    def text(self) -> str:
        added = "".join(text for _, text in self._insertions)
        used = [f"{name}() {body};" for name, body in _FUNCTIONS.items() if name in added]
        if "@abort" in added:
            used.append("trap 'exit 1' USR2;")
        insertions = [(0, " ".join(" ".join([_VARIABLES, *used]).split()) + " ")] if added else []
        pieces, done = [], 0
        for position, text in sorted(insertions + self._insertions, key=lambda each: each[0]):
            pieces += [self._script[done:position], text.replace("@", "_stepwell_")]
            done = position
        return "".join([*pieces, self._script[done:]])

    def _insert(self, position: int, text: str) -> None:
        """Add text at a position, after any that is there. `@` stands for our names' prefix."""
        self._insertions.append((position, text))

    def _block(self, block: ShellBlock, tested: bool, final: bool) -> None:
        for statement, after in zip(block.statements, [*block.statements[1:], None], strict=False):
            is_read = bool(after and _TESTS_THE_STATUS.match(self._script, after[0].start))
            self._statement(statement, tested or is_read, final and not after)

    def _statement(self, pipes: Statement, tested: bool, final: bool) -> None:
        last = pipes[-1]
        # In `[ -f x ] && cp x y`, the answer "no" mustn't fail the loop or the pipe around it.
        passes = len(pipes) > 1 and not (tested or final)
        if passes:
            self._insert(pipes[0].start, "{ ")
        for position, pipe in enumerate(pipes):
            has_fallback = any(each.operator == "||" for each in pipes[position:])
            # In `fetch && break`, the loop around it tries again, and fails if it runs out.
            is_retried = last.commands[0].program == "break"
            is_condition = pipe.operator == "&&" and (is_retried or self._asks(pipe))
            is_attempt = pipe.start in self._attempts
            self._insert(pipe.start, "{ " * is_attempt)
            self._pipe(pipe, tested or has_fallback or is_condition, final and pipe is last)
            self._insert(pipe.end, "; @try $?; }" * is_attempt)
        if passes:
            self._insert(last.end, "; @pass $?; }")
        if last.operator == "&" and self._follows_jobs:
            self._insert(last.operator_end, " @jobs=$@jobs$!,; ")

    def _asks(self, pipe: Pipe) -> bool:
        command = pipe.commands[-1]
        if pipe.is_negated or _is_question(pipe):
            return True
        if not command.is_compound:
            # A lone variable is a flag, as in `$verbose && echo`.
            return len(command.words) == 1 and bool(
                re.fullmatch(r'"?\$\{?(?!_stepwell_)\w+\}?"?', command.words[0])
            )
        ends = [block.statements[-1][-1] for block in command.blocks if block.statements]
        return all(map(self._asks, ends))

    def _pipe(self, pipe: Pipe, tested: bool, final: bool) -> None:
        first, *others = pipe.commands
        # Left as they are, a job keeps its `$!`, and the last program takes the shell's place.
        is_plain = pipe.operator == "&" or (pipe is self._last_pipe and not others)
        checked = not (tested or is_plain or first.defines)
        if checked:
            self._insert(pipe.start, "{ ")
        tested |= pipe.is_negated
        if others and not (tested and _is_question(pipe)):
            self._members(pipe.commands, tested, final)
        else:
            for command in pipe.commands:
                self._command(command, tested, final)
        if checked:
            self._insert(pipe.end, f"; @check $? {self._label(pipe)}; }}")

    def _label(self, pipe: Pipe) -> str:
        if len(pipe.commands) == 1 and pipe.commands[0].is_compound:
            return ""  # What failed inside it has been reported.
        line = self._script.count("\n", 0, pipe.start) + 1
        names = [
            c.program if re.fullmatch(r"[\w.+-]+", c.program) else "..." for c in pipe.commands
        ]
        return f"'line {line} ({' | '.join(names)})'"

    def _members(self, commands: list[ShellCommand], tested: bool, final: bool) -> None:
        """Have each program of a pipe report its failure on a spare descriptor, for `@pipe`."""
        statuses, output = self._statuses, self._output
        texts = [self._script[command.start : command.end] for command in commands]
        self._insert(commands[0].start, "{ { ")
        for number, command in enumerate(commands, 1):
            is_last, report = number == len(commands), f"|| echo {number}:$? >&{statuses}; }}"
            self._insert(command.start, "{ ( " if is_last else "{ ( @feed $? && :; ")
            self._own_jobs(command.start)
            self._command(command, tested, final and is_last)
            self._insert(command.end, f" ) {statuses}>&- {output}>&- {report}")
            may_be_cut = any(map(_STOPS_READING.search, texts[number:]))
            if may_be_cut and command.program not in _ENDS_BY_SIGPIPE:
                # If this `cat` ends by SIGPIPE, the reader has left, and that excuses the writer.
                self._insert(command.end, f" | {{ command cat {report}")
        closing = f" >&{output}; }} {statuses}>&1 | @pipe {len(commands)}; }} {output}>&1"
        self._insert(commands[-1].end, closing)

    def _command(self, command: ShellCommand, tested: bool, final: bool) -> None:
        before, after = self._around(command, tested)
        self._insert(command.start, before)
        for block in command.blocks:
            if block.role == "substitution":
                self._substitution(block, command, tested)
                continue
            if block.role == "subshell":
                self._own_jobs(block.start)
            if command.defines:
                self._block(block, tested=block.role == "condition", final=True)
            else:
                self._block(block, tested or block.role == "condition", final)
        self._insert(command.end, after)

    def _around(self, command: ShellCommand, tested: bool) -> tuple[str, str]:
        spelled = " ".join(command.words)
        if tested and command.program in self._functions:
            return "{ @ask $? && :; ", "; @answer $?; }"
        if switch := re.match(r"set(?! -- ) (?:.* )?([+-])(\w*e\w*|o errexit)\b", spelled):
            return "{ ", f"; @lax={'1' if switch[1] == '+' else ''}; }}"
        if spelled == "wait" and self._follows_jobs:
            return "{ @wait && ", "; }"
        if re.match(r'wait "?\$', spelled) and not command.blocks:
            is_stopped = self._kills and not tested
            return ("{ @each ", " || @stopped $?; }") if is_stopped else ("@each ", "")
        if attempts := [] if tested else self._attempts_in(command):
            self._attempts.update(pipe.start for pipe in attempts)
            return "{ ", "; @give_up $?; }"
        return "", ""

    def _attempts_in(self, command: ShellCommand) -> list[Pipe]:
        """List the programs before `&& break`, if the command is a loop."""
        return [
            pipe
            for block in command.blocks
            for *pipes, last in (block.statements if block.role == "loop" else ())
            if last.commands[0].words == ["break"] and all(each.operator == "&&" for each in pipes)
            for pipe in pipes
            if not self._asks(pipe)
        ]

    def _substitution(self, block: ShellBlock, command: ShellCommand, tested: bool) -> None:
        if not block.statements or self._script[block.start : block.end].lstrip().startswith("<"):
            return
        # The shell drops the status of a substitution, except in an assignment that stands alone.
        is_kept = not (command.words or command.is_compound) and len(command.blocks) == 1
        is_dropped = not (tested or is_kept)
        if is_dropped:
            self._insert(block.start, " ( ")
        self._own_jobs(block.start)
        self._block(block, tested, final=False)
        if is_dropped:
            self._insert(block.end, " ) || @abort $? ")

    def _own_jobs(self, position: int) -> None:
        """Have a subshell forget the jobs of its parent, for which it can't wait."""
        if self._follows_jobs:
            self._insert(position, " @jobs=; ")
