from tally import tally

import stepwell as sw


@sw.step
def numbers(size: int) -> list[int]:
    tally()
    return list(range(size))


@sw.step
def double(values: list[int]) -> list[int]:
    tally()
    return [2 * value for value in values]


@sw.step
def total(values: list[int]) -> int:
    tally()
    return sum(values)


@sw.step
def square(number: int) -> int:
    tally()
    return number * number


@sw.step
def increment(number: int) -> int:
    tally()
    return number + 1


@sw.pipeline
def three(size: int) -> int:
    return total(double(numbers(size)))


@sw.pipeline
def fan(size: int) -> int:
    return total(square.map(list(range(size))))


@sw.pipeline
def chain(size: int) -> int:
    number = 0
    for _ in range(size):
        number = increment(number)
    return number
