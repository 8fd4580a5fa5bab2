import stepwell as sw


@sw.step
def square(number: int) -> int:
    return number * number


@sw.step
def total(values: list[int]) -> int:
    return sum(values)


@sw.pipeline
def main(size: int) -> int:
    return total(square.map(list(range(size))))
