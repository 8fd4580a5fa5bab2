import sys

import flyte
from tally import tally

env = flyte.TaskEnvironment(name="benchmark")


@env.task(cache="auto")
def numbers(size: int) -> list[int]:
    tally()
    return list(range(size))


@env.task(cache="auto")
def double(values: list[int]) -> list[int]:
    tally()
    return [2 * value for value in values]


@env.task(cache="auto")
def total(values: list[int]) -> int:
    tally()
    return sum(values)


@env.task(cache="auto")
def square(number: int) -> int:
    tally()
    return number * number


@env.task(cache="auto")
def increment(number: int) -> int:
    tally()
    return number + 1


# These aren't cached: a parent's key leaves out its children's code, so it would hide an edit.
@env.task
def three(size: int) -> int:
    return total(double(numbers(size)))


@env.task
def fan(size: int) -> int:
    return total(list(flyte.map(square, range(size))))


@env.task
def chain(size: int) -> int:
    number = 0
    for _ in range(size):
        number = increment(number)
    return number


if __name__ == "__main__":
    flyte.init()
    local = flyte.with_runcontext(mode="local")
    print(local.run(globals()[sys.argv[1]], size=int(sys.argv[2])).outputs()[0])
