import pytest

from stepwell.jobs.orphans import MOST_TRIES, Canceller
from stepwell.model.errors import StepwellError


class Busy:
    poll_seconds = 0

    def __init__(self, refusals):
        self.refusals, self.calls = refusals, 0

    def cancel(self, handles):
        self.calls += 1
        if self.calls <= self.refusals:
            raise StepwellError("the engine is busy")


@pytest.mark.parametrize(
    ("refusals", "calls", "taken"), [(0, 1, []), (2, 3, ["a", "b"]), (99, MOST_TRIES, [])]
)
def test_a_cancel_is_repeated_until_it_works_but_not_for_ever(refusals, calls, taken):
    canceller = Canceller(backend := Busy(refusals))
    assert canceller.cancel(["a", "b"]) == (not refusals)
    assert [handle for _ in range(20) for handle in canceller.repeat()] == taken
    assert (backend.calls, canceller.has_work) == (calls, False)
