import sys

from joblib import Memory
from tally import tally

memory = Memory("cache", verbose=0)


@memory.cache
def numbers(size: int) -> list[int]:
    tally()
    return list(range(size))


@memory.cache
def double(values: list[int]) -> list[int]:
    tally()
    return [2 * value for value in values]


@memory.cache
def total(values: list[int]) -> int:
    tally()
    return sum(values)


@memory.cache
def square(number: int) -> int:
    tally()
    return number * number


@memory.cache
def increment(number: int) -> int:
    tally()
    return number + 1


def three(size: int) -> int:
    return total(double(numbers(size)))


def fan(size: int) -> int:
    return total([square(number) for number in range(size)])


def chain(size: int) -> int:
    number = 0
    for _ in range(size):
        number = increment(number)
    return number


if __name__ == "__main__":
    print(globals()[sys.argv[1]](int(sys.argv[2])))
