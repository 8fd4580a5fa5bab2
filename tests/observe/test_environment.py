import pytest


@pytest.fixture(autouse=True)
def variable(monkeypatch):
    monkeypatch.setenv("COLOUR", "red")


@pytest.mark.parametrize(
    "body",
    [
        "os.environ['COLOUR']",
        "os.environ.get('COLOUR')",
        "'COLOUR' in os.environ",
        "getenv('COLOUR')",
        "os.environb[b'COLOUR']",
        "os.path.expandvars('$COLOUR')",
        "os.environ.pop('COLOUR')",
        "os.environ.setdefault('COLOUR', 'green')",
        "import string; string.Template('$COLOUR').substitute(os.environ)",
        "import click; click.Option(['-c'], envvar='COLOUR').resolve_envvar_value(None)",
        "os.fork() or (os.getenv('COLOUR'), os._exit(0)); os.wait()",
        "env = os.environ.copy(); env['COLOUR']; subprocess.run('true', env=env)",
    ],
)
def test_a_variable_that_project_code_reads(bench, body, monkeypatch):
    outcome = bench.run(body, "from os import getenv")
    assert outcome.variables - {"PYTHONIOENCODING"} == {"COLOUR"}
    monkeypatch.setenv("OTHER", "1")
    assert "COLOUR" not in bench.broken(outcome)
    monkeypatch.setenv("COLOUR", "blue")
    assert "COLOUR" in bench.broken(outcome)


@pytest.mark.parametrize(
    "body",
    [
        "import tempfile, shutil; tempfile.gettempdir(); shutil.get_terminal_size()",
        "os.environ['COLOUR'] = 'green'; os.environ['COLOUR']",
        "subprocess.run('true', env={**os.environ, 'x': '1'})",
        "subprocess.run('true', env=dict(os.environ, x='1'))",
        "subprocess.run('true', env=os.environ | {'x': '1'})",
        "subprocess.run('true', env=os.environ)",
    ],
)
def test_what_is_no_read(bench, body):
    assert not bench.run(body).variables


@pytest.mark.parametrize(
    "body",
    ["[k for k in os.environ if k.startswith('APP')]", "dict(os.environ)", "repr(os.environ)"],
)
def test_the_whole_environment(bench, body, monkeypatch):
    outcome = bench.run(body)
    monkeypatch.setenv("STEPWELL_RUN_ID", "another")
    assert not bench.broken(outcome)
    monkeypatch.setenv("APP_NEW", "1")
    assert bench.broken(outcome) == {"os.environ"}


def test_declared_absent_and_empty_variables(bench, monkeypatch):
    outcome = bench.run("os.getenv('UNSET')", env=["COLOUR"])
    assert outcome.variables == {"COLOUR", "UNSET"}
    assert all("red" not in read.state for read in outcome.footprint.reads)
    monkeypatch.setenv("UNSET", "")
    assert bench.broken(outcome) == {"UNSET"}


def test_a_name_of_one_letter_after_a_library_went_through_all(bench, monkeypatch):
    monkeypatch.setenv("N", "1")
    body = "subprocess.run('true', env=os.environ); os.environ['N']"
    assert bench.run(body).variables == {"N"}


def test_pydantic_settings_reads_its_fields(bench, monkeypatch):
    pytest.importorskip("pydantic_settings")
    bench.write(".env", "APP_SIZE=${COLOUR}")
    top = """
        from pydantic_settings import BaseSettings
        class Settings(BaseSettings, env_prefix="APP_", env_file=".env", env_nested_delimiter="__"):
            size: str
    """
    outcome = bench.run("return Settings().size", top)
    assert (outcome.value, outcome.variables) == ("red", {"APP_SIZE", "APP_SIZE__*", "COLOUR"})
    assert ("file", ".env") in outcome.reads and not bench.broken(outcome)
    monkeypatch.setenv("APP_SIZE__WIDTH", "1")
    assert bench.broken(outcome) == {"APP_SIZE__*"}


def test_the_hooks_own_search_path_is_no_change(bench):
    assert not bench.broken(bench.run("os.getenv('PYTHONPATH')"))
