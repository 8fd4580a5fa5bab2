"""A low limit on open files slows a run down, or gets a clear message."""

from support.projects import STEPWELL


def test_a_run_keeps_within_the_limit_or_says_what_it_needs(project):
    project.pipeline("""
        @sw.step
        def save(number):
            (sw.context().output_dir / "number").write_text(str(number))
            time.sleep(0.1)
            return number

        @sw.pipeline
        def main(): return sum_up([save(n) for n in range(8)])

        sum_up = sw.step(lambda numbers: sum(numbers), name="sum")
    """)

    def run(limit, **options):
        script = f'ulimit -n {limit} && exec "$0" run pipeline.py -j 16'
        return project.call("sh", "-c", script, *STEPWELL, **options)

    assert "Raise the limit, as with `ulimit -n 1024`" in run(30, code=2).stderr
    assert run(64).stdout == "28\n"
