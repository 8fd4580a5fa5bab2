"""Write a workload in the form of Hamilton, Metaflow or DVC, with the same code in each step.

The last step is the result. A map becomes a loop inside one step, so its model loads once.
"""

import ast
import json
import sys
import textwrap
from pathlib import Path

tool, workload = sys.argv[1:]
tree = ast.parse(Path(f"{workload}.py").read_text())
marked = [
    each
    for each in tree.body
    if any(ast.unparse(mark).startswith("sw.") for mark in getattr(each, "decorator_list", ()))
]
others = [each for each in tree.body if each not in marked and "stepwell" not in ast.unparse(each)]
top = "\n".join(map(ast.unparse, others))
bodies, calls = {}, {}


class Result(str):
    """This is the name of the step that makes a value."""


def recording(name):
    def call(*given):
        calls[name] = f"{name}_body({', '.join(given)})", list(given)
        return Result(name)

    def over(items, **fixed):
        named = "".join(f", {key}={value}" for key, value in fixed.items())
        calls[name] = f"[{name}_body(item{named}) for item in {items!r}]", list(fixed.values())
        return Result(name)

    call.map = over
    return call


for function in marked:
    function.decorator_list = []
    if function.name != "main":
        name, function.name = function.name, f"{function.name}_body"
        bodies[name] = ast.unparse(function)
steps = {name: recording(name) for name in bodies}
exec(ast.unparse(marked[-1]), steps)
last = steps["main"]()


def hamilton():
    # A node's code counts by its own text, so the body goes inside it.
    nodes = [
        f"def {name}({', '.join(f'{each}: object' for each in needs)}) -> object:\n"
        + textwrap.indent(f"{bodies[name]}\nreturn {call}", "    ")
        for name, (call, needs) in calls.items()
    ]
    hidden = [each.name for each in others if isinstance(each, ast.FunctionDef)]
    text = "\n".join([top, *nodes])
    for name in hidden:  # Any other function of the module would be a node.
        text = text.replace(f"{name}(", f"_{name}(")
    Path("nodes.py").write_text(text)
    Path("peer.py").write_text(
        "import nodes\nfrom hamilton import driver\n"
        "runner = driver.Builder().with_modules(nodes).with_cache().build()\n"
        f"print(runner.execute([{last!r}])[{last!r}])"
    )


def metaflow():
    names, methods = ["start", *calls, "end"], []
    for name, following in zip(names, [*names[1:], None], strict=True):
        call, needs = calls.get(name, ("", []))
        lines = [f"{each} = self.{each}_value" for each in needs]
        lines += [f"self.{name}_value = {call}"] if call else []
        lines += [f"self.next(self.{following})" if following else f"print(self.{last}_value)"]
        methods.append(f"@step\ndef {name}(self):\n" + textwrap.indent("\n".join(lines), "    "))
    flow = "class Flow(FlowSpec):\n" + textwrap.indent("\n".join(methods), "    ")
    parts = ["from metaflow import FlowSpec, step", top, *bodies.values(), flow]
    Path("peer.py").write_text("\n".join([*parts, "if __name__ == '__main__':\n    Flow()"]))
    Path("last.txt").write_text(last)


def dvc():
    stages = {}
    for name, (call, needs) in calls.items():
        lines = ["import pickle", top, bodies[name]]
        lines += [f"{each} = pickle.load(open('{each}.pkl', 'rb'))" for each in needs]
        output = "result.json" if name == last else f"{name}.pkl"
        save = (
            "print({}, file=open({!r}, 'w'))"
            if name == last
            else "pickle.dump({}, open({!r}, 'wb'))"
        )
        Path(f"stage_{name}.py").write_text("\n".join([*lines, save.format(call, output)]))
        deps = [f"stage_{name}.py", *(f"{each}.pkl" for each in needs)]
        deps += ["data"] if "data/" in top + bodies[name] + call else []
        stages[name] = {"cmd": f"python stage_{name}.py", "deps": deps, "outs": [output]}
    Path("dvc.yaml").write_text(json.dumps({"stages": stages}))


{"hamilton": hamilton, "metaflow": metaflow, "dvc": dvc}[tool]()
