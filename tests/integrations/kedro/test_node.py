"""What a node depends on."""

import json

import pytest
from support.kedro_projects import ran

pytestmark = pytest.mark.slow

REGISTRY = "src/app/pipeline_registry.py"


def test_each_kind_of_function_depends_on_its_own_code_and_parameters(project):
    project.small(
        """
        def scale(x, by):
            return x * by

        def logged(function):
            @wraps(function)
            def wrapper(*args):
                return function(*args) + 0
            return wrapper

        @logged
        def decorated(x):
            return x + 1

        def chunks(x):
            yield from (x, x + 1)

        def pair(*, a, b):
            return {"sum": a + b, "difference": a - b}

        def names(columns):
            return list(columns)

        def silent(options):
            print("depth", options["tree"]["depth"])

        def nodes():
            return [
                Node(partial(scale, by=2), "params:x", "double", name="double"),
                Node(partial(scale, by=3), "params:x", "triple", name="triple"),
                Node(lambda x: x + 10, "params:x", "ten", name="ten"),
                Node(lambda x: x + 20, "params:x", "twenty"),
                Node(decorated, "params:x", "next", name="decorated"),
                Node(chunks, "params:x", "last", name="chunks"),
                Node(pair, {"a": "params:x", "b": "params:y"}, {"sum": "s", "difference": "d"},
                     name="pair"),
                Node(lambda s: s, "s", "total", name="total"),
                Node(names, "params:columns", "names", name="names"),
                Node(silent, "params:options", None, name="silent"),
                Node(lambda nothing: [nothing], "params:nothing", "listed", name="nothing"),
            ]
        """,
        parameters="""
        x: 1
        y: 5
        nothing: null
        columns: {b: 1, a: 2}
        options: {tree: {depth: 2, width: 3}, seed: 1}
        """,
    )
    first = project.run()
    expected = {"double": 2, "triple": 3, "ten": 11, "twenty": 21, "next": 2, "last": 2}
    expected |= {"total": 6, "d": -4, "names": ["b", "a"], "listed": [None]}
    assert first["result"] == expected
    assert sum(name.startswith("<lambda>__") for name in first.statuses) == 1

    project.edit(REGISTRY, "by=3", "by=4")
    project.edit(REGISTRY, "x + 10", "x + 11")
    project.edit(REGISTRY, "+ 0", "+ 100")
    project.edit(REGISTRY, "(x, x + 1)", "(x, x + 2)")
    project.edit(REGISTRY, '"a": "params:x", "b"', '"b": "params:x", "a"')
    project.edit("conf/base/parameters.yml", "{b: 1, a: 2}", "{a: 2, b: 1}")
    project.edit(
        "conf/base/parameters.yml",
        "{tree: {depth: 2, width: 3}, seed: 1}",
        "{seed: 1, tree: {width: 3, depth: 2}}",
    )
    second = project.run()
    assert ran(second) == {"triple", "ten", "decorated", "chunks", "pair", "names"}
    changed = {"triple": 4, "ten": 12, "next": 102, "last": 3, "d": 4, "names": ["a", "b"]}
    assert second["result"] == expected | changed


def test_it_depends_on_its_entries_their_classes_and_their_data(project):
    text = "{type: text.TextDataset, filepath: data/%s}"
    project.small(
        """
        def copy(x):
            return x

        def join(parts):
            return "".join(load() for load in parts.values())

        def flaky():  # Kedro saves the first output, and refuses None for the second
            from stepwell import context
            return "saved", "done" if context().attempt > 1 else None

        def nodes():
            plain = ["loud", "quiet", "glob", "made_by_pattern", "raw", "same", "old"]
            plain += ["hooked", "altered"]
            return [
                *(Node(copy, name, f"{name}_out", name=name) for name in plain),
                Node(flaky, None, ["model", "state"], name="flaky"),
                Node(join, "parts", "parts_out", name="parts"),
                Node(lambda: {"a": "1", "b": "2"}, None, "pieces", name="cut"),
                Node(join, "pieces", "pieces_out", name="pieces"),
                Node(lambda: (1, 2), None, "pair@json", name="encode"),
                Node(copy, "pair@text", "pair_out", name="transcoded"),
                Node(lambda: (1, 2), None, "cached", name="fill"),
                Node(repr, "cached", "cached_out", name="cached"),
            ]
        """,
        catalog=f"""
        loud: {{type: app.datasets.Loud}}
        quiet: {{type: app.datasets.Quiet}}
        glob: {{type: text.TextDataset, filepath: "data/${{globals:file}}"}}
        "made_{{how}}_pattern": {{type: text.TextDataset, filepath: "data/{{how}}.txt"}}
        made_by_pattern_out: {{type: MemoryDataset}}
        raw: {text % "raw.txt"}
        same: {text % "a.txt"}
        altered: {text % "a.txt"}
        old: {{type: text.TextDataset, filepath: data/old.txt, versioned: true}}
        model: {{type: text.TextDataset, filepath: data/model.txt, versioned: true}}
        parts: {{type: partitions.PartitionedDataset, path: data/parts, dataset: text.TextDataset}}
        pieces:
          type: partitions.PartitionedDataset
          path: data/pieces
          dataset: text.TextDataset
          overwrite: true
        pair@json: {{type: json.JSONDataset, filepath: data/pair.json, save_args: {{indent: null}}}}
        pair@text: {text % "pair.json"}
        cached: {{type: CachedDataset, dataset: {{type: json.JSONDataset, filepath: data/c.json}}}}
        """,
        settings="""
        from pathlib import PurePosixPath
        from kedro.framework.hooks import hook_impl
        from kedro_datasets.text import TextDataset

        class Hooks:
            @hook_impl
            def after_catalog_created(self, catalog):
                catalog["hooked"] = TextDataset(filepath="data/a.txt")
                catalog["altered"]._filepath = PurePosixPath("data", "a.txt")

        HOOKS = (Hooks(),)
        """,
    )
    project.write(
        "src/app/datasets.py",
        """
        from kedro.io import AbstractDataset

        class Base(AbstractDataset):
            def save(self, data): ...
            def _describe(self): return {}

        class Loud(Base):
            def load(self): return "HEY"

        class Quiet(Base):
            def load(self): return "hush"
        """,
    )
    project.write("conf/base/globals.yml", "file: a.txt")
    project.write("stepwell.yaml", "kedro: {nodes: {flaky: {retries: 1}}}")
    for name in ("a.txt", "b.txt", "by.txt", "raw.txt", "parts/p", "old.txt/2020/old.txt"):
        project.write(f"data/{name}", name)
    first = project.run()
    assert (first["result"]["pair_out"], first["result"]["cached_out"]) == ("[1, 2]", "(1, 2)")
    assert first.step("flaky")["attempts"] == 2
    assert ran(project.run()) == set()

    project.edit("src/app/datasets.py", "HEY", "HO")
    project.write("conf/base/globals.yml", "file: b.txt")
    project.edit("conf/base/catalog.yml", "{how}.txt", "b.txt")
    project.edit("conf/base/catalog.yml", "indent: null", "indent: 0")
    project.edit("src/app/settings.py", "data/a.txt", "data/b.txt")
    project.edit("src/app/settings.py", '"a.txt"', '"b.txt"')
    for name in ("raw.txt", "parts/q", "old.txt/2021/old.txt"):
        project.write(f"data/{name}", "new")
    second = project.run()
    same = {"quiet", "same", "cut", "pieces", "fill", "cached", "flaky"}
    assert ran(second) == second.statuses.keys() - same
    assert ("argument", "catalog:glob.filepath") in second.reasons("glob")
    assert second["result"] == first["result"] | {
        **{f"{name}_out": "b.txt" for name in ("glob", "made_by_pattern", "hooked", "altered")},
        "loud_out": "HO",
        "raw_out": "new",
        "old_out": "new",
        "parts_out": "parts/pnew",
        "pair_out": json.dumps([1, 2], indent=0),
    }

    pinned = project.run("--nodes", "old", "--load-versions", "old:2020")
    assert pinned["result"] == {"old_out": "old.txt/2020/old.txt"}


def test_an_incremental_dataset_gives_each_partition_once(project):
    project.small(
        """
        def nodes():
            return [
                Node(lambda parts: sorted(parts), "inbox", "names", name="read"),
                Node(lambda names: [*names], "names", "seen", name="confirm", confirms="inbox"),
            ]
        """,
        catalog="inbox: {type: partitions.IncrementalDataset, path: in, dataset: text.TextDataset}",
    )
    project.write("in/1", "")
    assert project.run()["result"] == {"seen": ["1"]}
    assert project.run()["result"] == {"seen": []}
    project.write("in/2", "")
    assert project.run()["result"] == {"seen": ["2"]}
    assert project.read("in/CHECKPOINT") == "2"


@pytest.mark.slow
def test_lightning_starts_its_ranks_in_a_node_and_only_the_first_saves(project):
    project.small(
        """
        def train():
            import lightning, torch

            fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
            fabric.launch()
            count = fabric.all_reduce(torch.ones(1), reduce_op="sum")
            return f"{fabric.global_rank} of {int(count)}"

        def nodes():
            return [Node(train, None, "text", name="train")]
        """,
        catalog="text: {type: text.TextDataset, filepath: data/a.txt}",
    )
    del project.env["PYTHONPATH"]  # PyTorch needs NumPy.
    project.run()
    assert project.read("data/a.txt") == "0 of 2"
    assert project.run().statuses == {"train": "reused"}
