import pytest
from support.kedro_projects import ran

pytestmark = pytest.mark.slow

SETTINGS = "src/app/settings.py"


def test_hooks_run_and_count_as_far_as_a_node_meets_them(project):
    project.small(
        """
        import random

        def add(x):
            if os.path.exists("broken"):
                raise ValueError("it broke")
            return x + 1

        def nodes():
            return [
                Node(add, "params:x", "y", name="add"),
                Node(lambda: random.random(), None, "draw", name="draw"),
            ]
        """,
        parameters="{x: 1, factor: 10, seed: 1, other: 1}",
        settings="""
        import random, time
        from kedro.framework.hooks import hook_impl

        def note(*words):
            with open("executions.log", "a") as log:
                print(*words, file=log)

        class Hooks:
            @hook_impl
            def before_pipeline_run(self, run_params, catalog):
                self.began, self.factor = time.time(), catalog.load("params:factor")
                random.seed(catalog.load("params:seed"))
                note("begin", *run_params["pipeline_names"])

            @hook_impl
            def before_node_run(self, inputs, run_id):
                return {name: self.scaled(value) for name, value in inputs.items()}

            def scaled(self, value):
                return value * self.factor

            @hook_impl
            def after_dataset_loaded(self, dataset_name, data):
                note("loaded", dataset_name, data)

            @hook_impl
            def before_dataset_saved(self, dataset_name):
                note("saving", dataset_name)

            @hook_impl
            def on_node_error(self, error, node):
                note(node.name, "failed:", error)

            @hook_impl
            def on_pipeline_error(self, error):
                note("the run failed:", error)

            @hook_impl
            def after_pipeline_run(self, run_result):
                note("end", run_result["y"].load())

        HOOKS = (Hooks(),)
        """,
    )
    first = project.run()
    always = {"begin __default__": 1, "end 11": 1}
    assert project.executions() == always | {
        "loaded params:x 1": 1,
        "saving y": 1,
        "saving draw": 1,
    }

    project.edit(SETTINGS, "failed:", "has failed:")
    unused = project.run("-p", "other=2")
    assert ran(unused) == set()
    assert "no node of this run takes the parameter 'other'" in unused.stderr
    assert project.executions() == always

    scaled = project.run("--params", "factor=20,seed=2")
    assert scaled["result"]["y"] == 21 and scaled["result"]["draw"] != first["result"]["draw"]
    assert set(scaled.reasons("add")) == {
        ("global", "app.settings.Hooks.factor"),
        ("global", "kedro.start_up.params:factor"),
        ("global", "kedro.start_up.params:seed"),
    }

    project.executions()
    project.write("broken", "")
    project.edit(SETTINGS, "value * self.factor", "value + self.factor")
    failed = project.run("--nodes", "add", "-p", "x=2", code=1)
    assert ("code", "app.settings.Hooks.scaled") in failed.reasons("add")
    assert project.executions().keys() >= {
        "add has failed: it broke",
        "the run has failed: add: ValueError: it broke",
    }

    (project.root / "broken").unlink()
    resumed = project.json("resume", "latest")
    assert (resumed["id"], resumed["result"]) == (failed["id"], {"y": 13})


def test_a_hook_that_uses_the_catalog_depends_on_all_of_it(project):
    project.small(
        "def nodes(): return [Node(lambda x: x, 'params:x', 'y', name='copy')]",
        parameters="{x: 1, overrides: {copy: 2}}",
        settings="""
        import decimal
        from kedro.framework.hooks import hook_impl

        class Hooks:
            @hook_impl
            def after_context_created(self, context):
                self.context = context
                decimal.setcontext(decimal.BasicContext)

            @hook_impl
            def before_node_run(self, node, catalog):
                assert self.context.params["x"] == 1
                return {"params:x": catalog.load(f"params:overrides.{node.name}")}

        HOOKS = (Hooks(),)
        """,
    )
    assert project.run()["result"] == {"y": 2}
    assert ran(project.run()) == set()
    project.edit(SETTINGS, "BasicContext", "ExtendedContext")
    third = project.run("-p", "overrides.copy=3")
    assert third["result"] == {"y": 3}
    assert set(third.reasons("copy")) >= {
        ("global", "kedro.catalog"),
        ("code", "app.settings.Hooks.after_context_created"),
    }


def test_configuration_that_the_project_adds_counts_for_every_node(project):
    project.small(
        'def nodes(): return [Node(abs, "params:x", "y", name="size")]',
        parameters="{x: 1}",
        settings="""
        CONFIG_LOADER_ARGS = {
            "base_env": "base",
            "default_run_env": "local",
            "config_patterns": {"spark": ["spark*"], "absent": ["absent*"]},
        }
        """,
    )
    project.write("conf/base/spark.yml", "ansi: true")
    project.run()
    project.write("conf/base/spark.yml", "ansi: false")
    assert project.run().reasons("size") == [("global", "kedro.conf.spark")]


def test_what_start_up_hooks_and_plugins_read_counts_for_every_node(project):
    project.small(
        """
        import gadget

        def nodes():
            return [Node(lambda: dict(gadget.STATE), None, "state", name="look")]
        """,
        parameters="{a: 1, b: {c: 1, unused: 1}, d: 1, e: 1, shown: 1}",
        settings="""
        import logging
        import gadget
        from kedro.framework.hooks import hook_impl

        class Hooks:
            @hook_impl
            def after_context_created(self, context):
                self.context = context
                params = context.params
                logging.info("With %s", params)
                gadget.keep(a=params["a"], has_catalog="params:a" in context.catalog)

            @hook_impl
            def after_catalog_created(self, parameters):
                gadget.keep(c=parameters["params:b"].get("c"))

            @hook_impl
            def before_pipeline_run(self, catalog, run_params):
                gadget.keep(d=catalog.load("params:d"), e=run_params["runtime_params"].get("e"))

            @hook_impl
            def after_pipeline_run(self):
                if self.context.params["shown"] == "fail":
                    raise ValueError("no report")

        HOOKS = (Hooks(), gadget.Plugin(level=1))
        """,
    )
    project.write("../outside/gadget-1.dist-info/METADATA", "Name: gadget\nVersion: 1")
    project.write("../outside/gadget-1.dist-info/RECORD", "gadget.py,,")
    project.write(
        "../outside/gadget.py",
        """
        from kedro.framework.hooks import hook_impl

        STATE = {}
        keep = STATE.update

        class Plugin:
            def __init__(self, level):
                self.level = level

            @hook_impl
            def after_context_created(self, context):
                context.config_loader.config_patterns["gadget"] = ["gadget*"]
                keep(context.config_loader.get("gadget"), level=self.level)
                keep(text=(context.project_path / "gadget.ini").read_text())
        """,
    )
    project.write("conf/base/gadget.yml", "mode: 1")
    project.write("gadget.ini", "1")
    project.run()

    # A hook that fails at the end fails the command, and the nodes' results stay.
    unread = project.run("-p", "b.unused=2", "-p", "shown=fail", code=1)
    assert (unread["status"], ran(unread)) == ("succeeded", set())
    assert "ValueError: no report" in unread.stderr

    project.write("conf/base/gadget.yml", "mode: 2")
    project.write("gadget.ini", "2")
    project.edit(SETTINGS, "level=1", "level=2")
    changed = project.run("--params", "a=2,b.c=2,d=2,e=2")
    state = dict.fromkeys(["a", "c", "d", "e", "mode", "level"], 2)
    assert changed["result"] == {"state": state | {"text": "2", "has_catalog": True}}
    assert {subject for _, subject in changed.reasons("look")} - {
        "app.settings.<module>",
        "gadget.<set-up>",
    } == {
        f"kedro.start_up.{name}"
        for name in (
            *("parameters.a", "parameters.params:b.c", "params:d", "run_params.runtime_params.e"),
            *("conf.gadget", "file.gadget.ini", "Plugin.level"),
        )
    }
    assert "no node of this run takes" not in changed.stderr
    assert project.json("show")["params"] == {"a": 2, "b.c": 2, "d": 2, "e": 2}


def test_what_a_plugin_reads_as_it_is_imported_counts(project):
    project.small(
        "def nodes(): return [Node(lambda a: a, 'params:a', 'out', name='look')]", parameters="a: 1"
    )
    project.write("../outside/gadget-1.dist-info/METADATA", "Name: gadget\nVersion: 1")
    project.write("../outside/gadget-1.dist-info/RECORD", "gadget.py,,")
    project.write(
        "../outside/gadget-1.dist-info/entry_points.txt", "[kedro.hooks]\ng = gadget:hooks"
    )
    project.write(
        "../outside/gadget.py",
        """
        import os
        from kedro.framework.hooks import hook_impl

        VALUE = open("gadget.ini").read() + os.getenv("GADGET", "")

        class Plugin:
            @hook_impl
            def before_node_run(self): return {"params:a": VALUE}

        hooks = Plugin()
        """,
    )
    for text, variable in ("a", ""), ("b", ""), ("b", "c"):
        project.write("gadget.ini", text)
        project.env["GADGET"] = variable
        assert project.run()["result"] == {"out": text + variable}
    assert ran(project.run()) == set()
