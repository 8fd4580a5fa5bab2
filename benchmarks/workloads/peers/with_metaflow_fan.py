from metaflow import FlowSpec, Parameter, step
from tally import tally


class Fan(FlowSpec):
    size = Parameter("size", type=int)

    @step
    def start(self):
        self.numbers = list(range(self.size))
        self.next(self.square, foreach="numbers")

    @step
    def square(self):
        tally()
        self.value = self.input * self.input
        self.next(self.total)

    @step
    def total(self, inputs):
        tally()
        self.result = sum(branch.value for branch in inputs)
        self.next(self.end)

    @step
    def end(self):
        print("result:", self.result)


if __name__ == "__main__":
    Fan()
