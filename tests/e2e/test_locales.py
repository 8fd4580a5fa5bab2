"""Names, parameters and logs that aren't ASCII work in every locale."""

import shutil
import subprocess

import pytest

PIPELINE = """
    @sw.step(name="größe 数")
    def measure(text):
        sys.stdout.buffer.write("数\\\\n".encode())
        return len(text)

    echo = sw.command("echo 数 > {out}/é.txt", name="echo")

    @sw.pipeline
    def main(text: str):
        echo()
        return measure(text)
"""


def test_an_ascii_locale(project):
    project.env |= {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    project.pipeline(PIPELINE)
    assert project.run("-p", "text=é数")["result"] == 2
    assert project.cli("get", "latest", "echo", "é.txt").stdout == "数\n"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("localedef"), reason="it makes a locale")
def test_a_latin_1_locale(project, tmp_path):
    source = project.write("../source", "LC_CTYPE\nEND LC_CTYPE\n")
    codes = "".join(f"<U{code:04X}> /x{code:02x}\n" for code in range(256))
    header = "<code_set_name> ISO-8859-1\n<escape_char> /\n"
    letters = project.write("../letters", f"{header}CHARMAP\n{codes}END CHARMAP\n")
    subprocess.run(["localedef", "-c", "-i", source, "-f", letters, tmp_path / "latin"])
    project.env |= {"LOCPATH": str(tmp_path), "LC_ALL": "", "LC_CTYPE": "latin", "LANG": "C"}
    project.pipeline(PIPELINE)
    assert project.run("-p", "text=é")["result"] == 2  # Its two bytes are two letters here.
    assert "数" in project.cli("logs").stdout
    project.write("stepwell.yaml", "compute: {__default__: {env: {NAME: 数}}}")
    errors = project.cli("run", "pipeline.py", "-p", "text=a", code=2).stderr
    assert "can't be written in latin-1" in errors and "Traceback" not in errors
