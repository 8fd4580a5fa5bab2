from metaflow import FlowSpec, Parameter, step
from tally import tally


class Three(FlowSpec):
    size = Parameter("size", type=int)

    @step
    def start(self):
        tally()
        self.values = list(range(self.size))
        self.next(self.double)

    @step
    def double(self):
        tally()
        self.values = [2 * value for value in self.values]
        self.next(self.total)

    @step
    def total(self):
        tally()
        self.result = sum(self.values)
        self.next(self.end)

    @step
    def end(self):
        print("result:", self.result)


if __name__ == "__main__":
    Three()
