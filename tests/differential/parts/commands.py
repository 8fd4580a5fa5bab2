"""Commands with pipes and several lines."""

from differential.parts.part import IF_UNTOUCHED, Part

READ = """
@sw.step
def read_N(folders, failed):
    return tell([(folder / "rows.txt").read_text() for folder in folders], len(failed))
"""
WORKING = {
    "pipe": "seq {x} 1005 | sort -r | tail -n 2 > {out}/rows.txt",
    "sigpipe": "yes {x} | head -n 2 > {out}/rows.txt\necho done >> {out}/rows.txt",
    "sigpipe-chain": "seq {x} 900000 | cat | head -n 1 > {out}/rows.txt",
    "handled": "test {x} = no || echo other > {out}/rows.txt\ngrep -q no {out}/rows.txt || true",
    "condition": "if echo {x} | grep -q 1; then echo one; else echo more; fi > {out}/rows.txt",
    "continued": "echo {x} |\n  cat \\\n  > {out}/rows.txt # a | comment",
    "loop": "for each in a {x}; do\n  echo $each | cat\ndone > {out}/rows.txt",
    "here-document": "cat > {out}/rows.txt <<END\na | b\nEND\necho {x} >> {out}/rows.txt",
    "substitution": "top=$(yes {x} | head -n 1)\necho $top > {out}/rows.txt",
    "negated": "! echo {x} | grep -q no\necho 'a|b' > {out}/rows.txt",
}
# These fail for the item `bad`.
FAILING = {
    "first-of-pipe": "expr {item} : good | sed s/^/{x}-/ > {out}/rows.txt",
    "middle-of-pipe": "echo {item} {x} | grep good | sort > {out}/rows.txt",
    "first-line": "test {item} = good\necho {x} > {out}/rows.txt",
    "pipe-of-first-line": "echo {item} | grep good | cat\necho {x} > {out}/rows.txt",
    "before-sigpipe": "echo {item} | grep good | yes {x} | head -n 1 > {out}/rows.txt",
    "semicolon": "test {item} = good; echo {x} > {out}/rows.txt",
    "in-loop": "for each in {item} good; do test $each = good; done\necho {x} > {out}/rows.txt",
    "in-subshell": "(test {item} = good; echo {x}) | cat > {out}/rows.txt",
    "in-substitution": "top=$(echo {item} | grep good | cat)\necho {x} > {out}/rows.txt",
}

PARTS = [
    *(
        Part(
            f"commands.{name}",
            f"shell_N = sw.command({template!r}, name='shell_N', TAGS){READ}",
            "out_N = read_N([shell_N(x)], [])",
        )
        for name, template in WORKING.items()
    ),
    *(
        Part(
            f"commands.{name}",
            f"shell_N = sw.command({template!r}, name='shell_N', TAGS){READ}",
            "ran_N = shell_N.options(allow_failures=1).map(['good', 'bad'], x=x)\n"
            "out_N = read_N(ran_N, ran_N.failed)",
        )
        for name, template in FAILING.items()
    ),
    Part(
        "commands.project-file",
        """
        shell_N = sw.command("echo {x} | tee rows_N.txt > {out}/rows.txt", name="shell_N", TAGS)
        """,
        "out_N = read_N([shell_N(x)], [])",
        reused_in=IF_UNTOUCHED,
    ).after(READ),
]
