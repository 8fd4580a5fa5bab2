import math

from stepwell.model import serial
from stepwell.model.metrics import series, step_metrics, storable
from stepwell.model.records import MetricPoint


def test_a_series_gives_its_last_value_and_a_map_a_list_in_item_order():
    points = [("loss", 3, None), ("loss", 2, None), ("loss", 1, 10)]
    assert series(points) == {"loss": [(0, 3), (1, 2), (10, 1)]}
    assert step_metrics({"": points}) == {"loss": 1}
    assert step_metrics({"10": points, "9": points[:1]}) == {"loss": [3, 1]}


def test_a_diverged_metric_survives_json():
    stored = serial.dumps([("loss", storable(-math.inf), None)])
    assert step_metrics({"": serial.loads(stored, list[MetricPoint])}) == {"loss": -math.inf}
