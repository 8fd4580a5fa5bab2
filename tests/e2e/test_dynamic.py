"""Pipelines whose bodies wait for values."""


def test_a_dynamic_pipeline_branches_loops_and_calls_itself(project):
    project.write("data/a.txt", "1")
    project.write("data/b.txt", "")
    project.pipeline("""
        @sw.step
        def halve(loss):
            executed("halve")
            sw.log_metric("loss", loss / 2)
            return loss / 2
        @sw.step
        def name(file): return file.name
        @sw.step
        def report(_): return sorted(sw.context().metrics)

        @sw.pipeline(dynamic=True)
        def improve(loss, goal):
            return loss if loss <= goal else improve(halve(loss), goal)

        @sw.pipeline(dynamic=True)
        def filled(files): return [name(file) for file in files if file.read_text()]

        @sw.pipeline
        def main(goal: float = 2):
            best = improve(halve(16), goal)
            return [best, report(best), filled(sw.files("data"))]
    """)
    run = project.run()
    assert run["result"] == [2, ["halve", "improve.halve", "improve.halve-2"], ["a.txt"]]
    assert project.executions() == {"halve": 3}
    assert project.run().statuses == dict.fromkeys(run.statuses, "reused")
    assert project.run("-p", "goal=1")["result"][0] == 1
    assert project.executions() == {"halve": 1}


def test_the_pipeline_that_is_run_may_itself_be_dynamic(project):
    project.pipeline("""
        @sw.step
        def square(n): return n * n
        @sw.step
        def notify(): print(sw.context().status)

        @sw.pipeline(dynamic=True)
        def main(count: int = 2):
            sw.on_exit(notify)
            return [square(n) for n in range(count)]
    """)
    run = project.run("-p", "count=3")
    assert run["result"] == [0, 1, 4]
    assert list(run.statuses) == ["notify", "square", "square-2", "square-3"]
    assert "notify | succeeded" in run.stderr


def test_failures_and_skips_pass_through_dynamic_pipelines(project):
    project.pipeline("""
        @sw.step
        def same(value): return value
        @sw.step
        def gate(): raise sw.Skip("no")

        @sw.pipeline(dynamic=True)
        def body(kind):
            if kind == "skip":
                raise sw.Skip("no")
            if kind == "gate":
                return gate()
            if kind == "mistake" and same(1):
                pass
            return 1 / 0

        @sw.pipeline
        def main():
            for kind in ("skip", "gate", "mistake", "error"):
                same.options(name=kind)(body(kind))
    """)
    run = project.run(code=1)
    statuses = [run.statuses[kind] for kind in ("skip", "gate", "mistake", "error")]
    assert statuses == ["skipped", "skipped", "blocked", "blocked"]
    assert "pipeline.py:21: `if` needs the result of 'same'" in run.stderr
    assert "return 1 / 0" in run.step("body-4")["error"]["traceback"]
