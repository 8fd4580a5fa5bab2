import sys

from hamilton import driver
from hamilton.function_modifiers import parameterize, source
from hamilton.htypes import Collect, Parallelizable
from tally import tally

SHAPE, SIZE = sys.argv[1], int(sys.argv[2])
LINKS = SIZE if SHAPE == "chain" else 1


def numbers(size: int) -> list[int]:
    tally()
    return list(range(size))


def double(numbers: list[int]) -> list[int]:
    tally()
    return [2 * value for value in numbers]


def three(double: list[int]) -> int:
    tally()
    return sum(double)


def item(size: int) -> Parallelizable[int]:
    yield from range(size)


def square(item: int) -> int:
    tally()
    return item * item


def fan(square: Collect[int]) -> int:
    tally()
    return sum(square)


@parameterize(**{f"link_{n + 1}": {"number": source(f"link_{n}")} for n in range(LINKS)})
def increment(number: int) -> int:
    tally()
    return number + 1


if __name__ == "__main__":
    builder = driver.Builder().with_modules(sys.modules[__name__]).with_cache()
    if SHAPE == "fan":
        from hamilton.execution.executors import SynchronousLocalTaskExecutor

        builder = builder.enable_dynamic_execution(allow_experimental_mode=True)
        builder = builder.with_remote_executor(SynchronousLocalTaskExecutor())
    wanted = f"link_{SIZE}" if SHAPE == "chain" else SHAPE
    print(builder.build().execute([wanted], inputs={"size": SIZE, "link_0": 0})[wanted])
