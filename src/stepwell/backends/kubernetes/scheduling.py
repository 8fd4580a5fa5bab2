"""Whether a pod that has no place is in a queue, or asks for what no node will have."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal

from stepwell.backends.kubernetes.shapes import Json

# What the Cluster Autoscaler and Karpenter tell a pod.
_PROMISES = ("TriggeredScaleUp", "Nominated")
_REFUSAL = "NotTriggerScaleUp"
_FULL_FOR_NOW = r"(?i)max .* reached|backoff|not ready for scale-up"
# Taints of nodes that are starting, ailing or leaving.
_PASSING_TAINT = (
    r"node\.(cloudprovider\.)?kubernetes\.io/.*|.*Autoscaler|karpenter\.sh/.*|.*not-ready"
)
_SCALES = {"": 1, "n": 1e-9, "u": 1e-6, "m": 1e-3} | {
    unit: base ** (power + 1)
    for units, base in (("k M G T P E", 1000), ("Ki Mi Gi Ti Pi Ei", 1024))
    for power, unit in enumerate(units.split())
}


def may_get_a_node(
    spec: Json, complaint: str, nodes: Sequence[Json] | None, events: Sequence[Json]
) -> bool:
    """`complaint` is the scheduler's. `nodes` is None if the driver may not list them."""
    if "not found" in complaint:  # a volume's claim
        return False
    news = [event for event in events if event.get("reason") in (*_PROMISES, _REFUSAL)]
    if news and (news[-1]["reason"] != _REFUSAL or re.search(_FULL_FOR_NOW, news[-1]["message"])):
        return True
    if nodes is not None:
        return any(_fits_when_empty(spec, node) for node in nodes)
    # The scheduler looks for victims only on nodes that would do if they were emptier.
    return bool(re.search(rf"No preemption victims|unschedulable|{{({_PASSING_TAINT})", complaint))


def waits_for_quota(complaint: str) -> bool:
    """Whether a pod that couldn't be made would fit its quota once others have ended."""
    parts = re.search(r"exceeded quota.*requested: (\S+), used: .*limited: (\S+)", complaint)
    if parts is None:
        return False
    asked, limits = (dict(re.findall(r"([^=,]+)=([^,]+)", part)) for part in parts.groups())
    return all(quantity(asked.get(name, "0")) <= quantity(most) for name, most in limits.items())


def quantity(text: str) -> Decimal:
    parts = re.fullmatch(r"(.*?)([A-Za-z]*)", text)
    assert parts
    return Decimal(parts[1]) * Decimal(str(_SCALES[parts[2]]))


def _fits_when_empty(spec: Json, node: Json) -> bool:
    labels = node["metadata"].get("labels", {})
    room = node.get("status", {}).get("allocatable", {})
    requests = [each.get("resources", {}).get("requests", {}) for each in spec["containers"]]
    affinity = spec.get("affinity", {}).get("nodeAffinity", {})
    terms = affinity.get("requiredDuringSchedulingIgnoredDuringExecution", {})
    return (
        spec.get("nodeSelector", {}).items() <= labels.items()
        and any(
            all(_matches(rule, labels) for rule in term.get("matchExpressions", ()))
            for term in terms.get("nodeSelectorTerms", [{}])
        )
        and all(_is_borne(taint, spec) for taint in node.get("spec", {}).get("taints", ()))
        and all(
            sum(quantity(each.get(name, "0")) for each in requests) <= quantity(room.get(name, "0"))
            for name in {name for each in requests for name in each}
        )
    )


def _matches(rule: Json, labels: Mapping[str, str]) -> bool:
    value, values = labels.get(rule["key"]), rule.get("values", ())
    if rule["operator"] in ("Gt", "Lt"):
        sign = 1 if rule["operator"] == "Gt" else -1
        return value is not None and value.isdigit() and (int(value) - int(values[0])) * sign > 0
    is_there = value in values if rule["operator"].endswith("In") else value is not None
    return is_there != ("Not" in rule["operator"])


def _is_borne(taint: Json, spec: Json) -> bool:
    if taint["effect"] == "PreferNoSchedule" or re.fullmatch(_PASSING_TAINT, taint["key"]):
        return True
    return any(
        each.get("key", taint["key"]) == taint["key"]
        and each.get("effect", taint["effect"]) == taint["effect"]
        and (each.get("operator") == "Exists" or each.get("value") == taint.get("value"))
        for each in spec.get("tolerations", ())
    )
