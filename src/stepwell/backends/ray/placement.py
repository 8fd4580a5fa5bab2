"""Whether any node could hold a job. Ray itself lets such a task wait for ever."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

# Nodes that were started together with the head may still be joining.
_FIXED_CLUSTER_SECONDS = 10
_GROWING_CLUSTER_SECONDS = 20 * 60


class Shortage(NamedTuple):
    message: str
    patience: float  # how long it may last before the job is given up


def shortage(
    needs: Mapping[str, float],
    labels: Mapping[str, str],
    nodes: Sequence[Mapping[str, Any]],
    may_grow: bool,
) -> Shortage | None:
    """None if a live node is large enough, even if it is busy. `nodes` is as in `ray.nodes()`."""
    fitting = [node for node in nodes if _fits(needs, labels, node)]
    if any(node["Alive"] for node in fitting):
        return None
    live = [node for node in nodes if node["Alive"]]
    most = {name: max((n["Resources"].get(name, 0) for n in live), default=0) for name in needs}
    wanted = ", ".join(f"{name}={_amount(name, needs[name])}" for name in needs)
    message = f"no Ray node has {wanted}"
    if labels:
        message += " with the labels " + ", ".join(f"{k}={v}" for k, v in labels.items())
    if scarce := [
        f"{name}={_amount(name, most[name])}" for name in needs if most[name] < needs[name]
    ]:
        message += f" (the most on one node is {', '.join(scarce)})"
    # A node that fitted and has gone may well be replaced.
    is_hopeful = may_grow or bool(fitting)
    return Shortage(message, _GROWING_CLUSTER_SECONDS if is_hopeful else _FIXED_CLUSTER_SECONDS)


def _fits(needs: Mapping[str, float], labels: Mapping[str, str], node: Mapping[str, Any]) -> bool:
    is_large = all(node["Resources"].get(name, 0) >= amount for name, amount in needs.items())
    return is_large and all(_matches(rule, node["Labels"].get(key)) for key, rule in labels.items())


def _matches(rule: str, value: str | None) -> bool:
    """Ray's selectors: `a`, `in(a,b)`, and either after `!`."""
    body = rule.removeprefix("!")
    choices = body[3:-1].split(",") if body.startswith("in(") else [body]
    return (value in [choice.strip() for choice in choices]) != rule.startswith("!")


def _amount(name: str, amount: float) -> str:
    return f"{amount / 2**30:.3g}Gi" if name == "memory" else f"{amount:g}"
