"""The few scikit-learn objects whose state differs between equal fits."""

from typing import Any

from stepwell.fingerprint.values.objects import own_attributes, split_object
from stepwell.fingerprint.values.parts import Attributes, Parts, Splitter, Survey

_TREE_STATE_LENGTH = 13
_QUERY_COUNTERS = slice(7, 11)


def _boosted_model(value: Any, survey: Survey) -> tuple[object, ...]:
    """It draws seeds even where it has no use for them. Unseeded, they are no content."""
    if value.random_state is not None or not hasattr(value, "_bin_mapper"):
        return split_object(value, survey)
    state, mapper = own_attributes(value), own_attributes(value._bin_mapper)
    state["_bin_mapper"] = _without(mapper, "random_state")
    return type(value), _without(state, "_random_seed", "_feature_subsample_rng")


def _without(attributes: Attributes, *names: str) -> Attributes:
    return Attributes(item for item in attributes.items() if item[0] not in names)


def _search_tree(value: Any, survey: Survey) -> tuple[object, ...]:
    """A KD-tree or ball tree counts its queries, and threads race to do so."""
    state = list(value.__getstate__())
    if len(state) == _TREE_STATE_LENGTH and all(type(n) is int for n in state[_QUERY_COUNTERS]):
        del state[_QUERY_COUNTERS]
    return type(value), Parts(state), own_attributes(value)


SPLITTERS: dict[str, Splitter] = {
    "sklearn.BaseHistGradientBoosting": _boosted_model,
    "sklearn.BinaryTree32": _search_tree,
    "sklearn.BinaryTree64": _search_tree,
}
