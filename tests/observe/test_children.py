"""The observers see what child processes read, and which connections a step makes."""

import os
import socket

import pytest

SCRIPT = """
    import os, helpers, packaging
    print(open("x.txt").read(), os.getenv("COLOUR"))
"""


@pytest.mark.parametrize(
    "body",
    [
        "subprocess.run([sys.executable, 'script.py'], check=True)",
        "subprocess.run([sys.executable, '-m', 'script'], check=True)",
        "subprocess.run([sys.executable, '-E', 'script.py'], check=True)",
        "subprocess.run(f'PYTHONPATH=. {sys.executable} script.py', shell=True, check=True)",
    ],
)
def test_a_python_script(traced, body, monkeypatch):
    inputs = {"script.py": SCRIPT, "helpers.py": "A = 1", "x.txt": "one"}
    for name, text in inputs.items():
        traced.write(name, text)
    for outcome in (traced.run(body), traced.run()):  # the second may find bytecode
        assert not traced.broken(outcome)
        assert {("file", name) for name in inputs} | {("env", "COLOUR")} <= outcome.reads
        assert "packaging" in outcome.observation.libraries


def test_a_new_file_beside_a_script_counts_only_if_it_would_be_imported(traced):
    traced.write("script.py", "import json")
    outcome = traced.run("subprocess.run([sys.executable, 'script.py'])")
    traced.write("unrelated.py")
    assert not traced.broken(outcome)
    traced.write("json.py")
    assert traced.broken(outcome) == {"json.py"}


def test_a_childs_own_sitecustomize_still_runs(traced, monkeypatch):
    traced.write("site/sitecustomize.py", "print('mine')")
    monkeypatch.setenv("PYTHONPATH", "site")
    body = "return subprocess.check_output([sys.executable, '-c', ''], stderr=subprocess.STDOUT)"
    assert traced.run(body).value == b"mine\n"


def test_a_shell_script(traced, monkeypatch):
    tool = traced.write("../bin/tool", '#!/bin/sh\ncat x.txt; echo "${COLOUR:-red}"; ls data\n')
    tool.chmod(0o755)
    traced.write("x.txt")
    traced.write("data/a")
    monkeypatch.setenv(
        "PATH", f"{traced.scratch}/none:{tool.parent.resolve()}:{os.environ['PATH']}"
    )
    outcome = traced.run("subprocess.run('tool $SIZE; rm -rf out; mkdir out', shell=True)")
    assert not traced.broken(outcome)
    expected = {("program", "tool"), ("program", "cat"), ("file", "x.txt"), ("listing", "data")}
    assert expected <= outcome.reads and outcome.variables == {"COLOUR", "SIZE"}
    assert not traced.broken(traced.run())
    tool.write_text("#!/bin/sh\n")
    assert traced.broken(outcome) == {"tool"}


def test_a_shell_counter_runs_again(traced):
    line = "n=0; [ -f n ] && n=$(cat n); echo $((n + 1)) > n"
    assert traced.broken(traced.run(f"os.system({line!r})")) == {"n"}
    assert traced.broken(traced.run()) == {"n"}


@pytest.mark.parametrize(
    ("line", "counts"),
    [
        ("date > day", True),
        ("ls $(date +%F) 2>&1", True),
        ("echo $(($(date +%s) - 60)) > since", True),
        ("day=$(date 2>&1)", True),
        ("a=$(date +%s); b=$(date +%s); echo $((b - a)) $a > took", True),
        ("a=$(date +%s); b=$(date +%s); echo $((b - a)) > took", False),
        ("date", False),
        ('echo "$(date) began"', False),
        ('echo "$(date) began" >> run.log', False),
        ("date -d 2020-01-02 +%j > day", False),
    ],
)
def test_the_date_program_counts_unless_it_stamps_a_log(traced, line, counts):
    found = traced.run(f"os.system({line!r})").uncheckable
    assert found == ({("clock", "date")} if counts else set())


@pytest.mark.parametrize("line", ["date", "{python} -c 'import time; print(time.ctime())'"])
def test_a_date_that_is_captured_with_the_errors_is_no_stamp(traced, line):
    outcome = traced.run(f"subprocess.getoutput({line!r}.format(python=sys.executable))")
    assert {kind for kind, _ in outcome.uncheckable} == {"clock"}


def test_the_fallback_cannot_vouch_for_a_child(fallback):
    outcome = fallback.run("subprocess.run('cat steps.py', shell=True); subprocess.run(['true'])")
    assert outcome.uncheckable == {("process", "cat"), ("process", "true")}


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_worker_pool(bench, method):
    bench.write("x.txt", "one")
    bench.write("work.py", "import os\ndef work(name): return open(name).read(), os.getenv('SIZE')")
    body = f"""
        with multiprocessing.get_context({method!r}).Pool(1) as pool:
            return pool.map(work.work, ["x.txt"])
    """
    outcome = bench.run(body, "import multiprocessing, work")
    assert outcome.value == [("one", None)]
    # In an activated environment, starting this interpreter looks like a search along PATH.
    assert outcome.reads - {("program", "python")} == {("file", "x.txt"), ("env", "SIZE")}
    assert not (bench.broken(outcome) or outcome.observation.imported or outcome.footprint.written)


def test_a_connection_out_of_the_task(bench):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        outcome = bench.run(f"socket.create_connection(('127.0.0.1', {port}))", "import socket")
    assert outcome.uncheckable == {("connection", f"127.0.0.1:{port}")}


def test_an_inherited_socket_is_a_connection(bench):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        top = f"import socket; S = socket.create_connection(('127.0.0.1', {port}))\n"
        outcome = bench.run("pass", top + "BEGIN = {'inherited': [S.fileno()]}")
    assert outcome.uncheckable == {("connection", f"127.0.0.1:{port}")}


def test_sockets_within_the_task(bench):
    body = """
        server = socket.create_server(("127.0.0.1", 0))
        socket.create_connection(server.getsockname())
        server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
        server.bind("own.sock"), server.listen(), client.connect("own.sock"), os.remove("own.sock")
    """
    assert not bench.broken(bench.run(body, "import socket"))


def test_the_fallback_knows_native_clients(fallback):
    body = "normalize_filepath('s3://key:secret@bucket/x.parquet')"
    top = "from polars._utils.various import normalize_filepath"
    outcome = fallback.run(body, top, modules=["psycopg", "polars"])
    assert outcome.uncheckable == {("connection", "psycopg"), ("connection", "s3://bucket")}


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="x32 exists only there")
def test_a_foreign_abi_is_uncheckable(traced):
    outcome = traced.run("import ctypes; ctypes.CDLL(None).syscall(0x40000000 + 39)")
    assert [kind for kind, _ in outcome.uncheckable] == ["process"]


def test_a_container_client_is_uncheckable(traced):
    (traced.root / "docker").symlink_to("/bin/sh")
    outcome = traced.run("subprocess.run(['./docker', '-c', ':'])")
    assert outcome.uncheckable == {("process", "docker")}


def test_io_uring_is_refused(traced):
    body = """
        libc = ctypes.CDLL(None, use_errno=True)
        libc.syscall(425, 1, ctypes.create_string_buffer(120))
        return errno.errorcode[ctypes.get_errno()]
    """
    assert traced.run(body, "import ctypes, errno").value == "ENOSYS"
