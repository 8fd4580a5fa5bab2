import pytest

from stepwell.execute.resources import resource_variables
from stepwell.observe.machine import value_of


@pytest.mark.parametrize("subject", ["os.environ", "O*"])
def test_a_tasks_share_of_the_machine_is_no_part_of_the_whole_environment(subject):
    granted = resource_variables(threads=1, gpus=["0"], chosen={})
    assert value_of(subject, {"OWN": "1"} | granted) == "OWN=1"
