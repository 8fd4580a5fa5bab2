import pytest

from stepwell.backends.kubernetes.states import may_get_a_node, waits_for_quota

pytestmark = pytest.mark.slow  # Quantities are parsed by the official client.

SPEC = {"containers": [{"resources": {"requests": {"memory": "2Gi"}}}]}


def node(memory, *taints):
    spec = {"taints": [{"key": key, "effect": "NoSchedule"} for key in taints]}
    return {"metadata": {}, "spec": spec, "status": {"allocatable": {"memory": memory}}}


@pytest.mark.parametrize(
    ("nodes", "event", "waits"),
    [
        ([node("4000000Ki")], ("", ""), True),
        ([node("2G")], ("", ""), False),
        ([node("4Gi", "gpu")], ("", ""), False),
        ([node("4Gi", "node.kubernetes.io/not-ready")], ("", ""), True),
        ([], ("TriggeredScaleUp", ""), True),
        ([], ("NotTriggerScaleUp", "1 max node group size reached"), True),
        ([], ("NotTriggerScaleUp", "1 Insufficient memory"), False),
    ],
)
def test_whether_a_pod_waits(nodes, event, waits):
    events = [{"reason": event[0], "message": event[1]}]
    assert may_get_a_node(SPEC, "", nodes, events) == waits


@pytest.mark.parametrize(("asked", "waits"), [("500m", True), ("2", False)])
def test_a_quota_is_waited_for_only_if_the_pod_would_fit_it(asked, waits):
    complaint = f"exceeded quota: q, requested: cpu={asked}, used: cpu=1, limited: cpu=1"
    assert waits_for_quota(complaint) == waits
