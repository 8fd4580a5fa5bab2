import sys

from prefect import flow, task
from prefect.cache_policies import INPUTS, TASK_SOURCE
from tally import tally

cached_task = task(cache_policy=INPUTS + TASK_SOURCE, persist_result=True)


@cached_task
def numbers(size: int) -> list[int]:
    tally()
    return list(range(size))


@cached_task
def double(values: list[int]) -> list[int]:
    tally()
    return [2 * value for value in values]


@cached_task
def total(values: list[int]) -> int:
    tally()
    return sum(values)


@cached_task
def square(number: int) -> int:
    tally()
    return number * number


@flow
def three(size: int) -> int:
    return total(double(numbers(size)))


@flow
def fan(size: int) -> int:
    return total(square.map(range(size)).result())


if __name__ == "__main__":
    print(globals()[sys.argv[1]](int(sys.argv[2])))
