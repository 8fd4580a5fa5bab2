"""A step's signature survives for type checkers."""

import sys

import pytest


@pytest.mark.slow
def test_mypy_sees_through_the_decorators(project):
    pytest.importorskip("mypy")
    project.write(
        "flow.py",
        """
        from typing import assert_type

        import stepwell as sw

        @sw.step
        def load(data: sw.File) -> list[int]: return []

        @sw.step(retries=2, tags=["gpu"])
        def train(rows: list[int], alpha: float = 1) -> str: return ""

        @sw.pipeline(dynamic=True)
        def main(alpha: float) -> str:
            rows = assert_type(load(sw.File("a")), list[int])
            assert_type(load.map(sw.files("b"))[0], list[int])
            train(rows, alpha="high")  # type: ignore[arg-type]
            train.options(name="x")()  # type: ignore[call-arg]
            train.options(retries="x")  # type: ignore[arg-type]
            sw.on_exit(train, 1)  # type: ignore[arg-type]
            return assert_type(train.options(cache=False)(rows, alpha), str)

        assert_type(main(0.5), str)
        assert_type(sw.run(main).id, str)
        """,
    )
    # Strict mode reports each `ignore` that no error needs.
    assert "Success" in project.call(sys.executable, "-m", "mypy", "--strict", "flow.py").stdout
