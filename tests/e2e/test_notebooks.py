"""Pipelines in a real Jupyter kernel."""

import base64
import json
import sys

import pytest

NOTEBOOK = """
import json, sys
from jupyter_client.manager import KernelManager

for cells in json.load(sys.stdin):
    kernel = KernelManager(transport="ipc", ip=sys.argv[1])
    kernel.start_kernel()
    client = kernel.blocking_client()
    client.start_channels()
    client.wait_for_ready(60)
    for cell in cells:
        shown = {"stdout": "", "stderr": "", "pictures": []}
        def take(message):
            content = message["content"]
            if "text" in content:
                shown[content["name"]] += content["text"]
            elif "ename" in content:
                shown["error"] = "\\n".join(content["traceback"])
            elif "image/png" in content.get("data", ()):
                shown["pictures"].append(content["data"]["image/png"])
        client.execute_interactive(cell, output_hook=take, timeout=60)
        print(json.dumps(shown))
    client.stop_channels()
    kernel.shutdown_kernel(now=True)
"""


@pytest.mark.slow
def test_steps_live_in_a_notebook(project, tmp_path_factory):
    steps = (
        "import stepwell as sw\n"
        "class Box:\n    def __init__(self, n): self.n = n\n"
        "from IPython.display import Image, display\n"
        "@sw.step\ndef load():\n"
        "    display({'rows': 2}, *(Image(b'PNG%d' % n, format='png') for n in range(11)))\n"
        "    return Box(2)\n"
        "@sw.step\ndef train(box):\n    print('training')\n    return scale(box.n)\n"
        "@sw.pipeline\ndef main(): return train(load())"
    )
    run = "run = sw.run(main); print(run.result, *(step.status for step in run.steps))"
    double, broken = "def scale(n): return 2 * n", "def scale(n): return n / 0"
    wrong = "@sw.pipeline\ndef wrong():\n    if load(): pass\nsw.run(wrong)"
    asks = "def scale(n): return input('n? ')"
    kernels = [
        [steps, double, run, double.replace("2", "3"), run, broken, run, wrong, asks, run],
        [double, steps, run],
    ]
    folder = tmp_path_factory.mktemp("k")
    env = {"IPYTHONDIR": str(folder), "JUPYTER_DATA_DIR": str(folder)}
    done = project.call(
        sys.executable, "-c", NOTEBOOK, folder / "s", input=json.dumps(kernels), env=env
    )
    cells = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    assert [cell["stdout"] for cell in cells if cell["stdout"]] == [
        "4 ran ran\n",
        "6 reused ran\n",
        "None reused failed\n",
        "None reused failed\n",
        "4 reused reused\n",
    ]
    assert "train | training" in cells[2]["stderr"]
    assert "return n / 0" in cells[6]["stderr"]
    assert "`if` needs the result of 'load'" in cells[7]["error"]
    assert cells[7]["error"].splitlines()[1:-1] == ["    if load(): pass"]
    assert "EOFError: a step has no input" in cells[9]["stderr"]
    assert "load | {'rows': 2}" in cells[2]["stderr"]
    for ran_or_reused in (cells[2], cells[-1]):
        pictures = [base64.b64decode(each) for each in ran_or_reused["pictures"]]
        assert pictures == [b"PNG%d" % n for n in range(11)]


def test_a_step_has_its_own_event_loop_though_the_caller_is_in_one(project):
    project.pipeline("""
        import asyncio

        @sw.step
        def fetch():
            loop = asyncio.get_event_loop()
            try:
                return loop.run_until_complete(asyncio.sleep(0, "fetched"))
            finally:
                loop.close()

        @sw.pipeline
        def main(): return fetch()

        async def cell(): print(sw.run(main).result)
        asyncio.run(cell())
    """)
    assert project.call(sys.executable, "pipeline.py").stdout == "fetched\n"
