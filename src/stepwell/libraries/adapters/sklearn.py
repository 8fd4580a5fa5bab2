"""scikit-learn. A few of its objects have state that differs between equal fits."""

from __future__ import annotations

from typing import Any

from ..interface import Adapter, Attributes, DigestContext, OptionAccess, Parts, Traits

_TREE_STATE_LENGTH = 13
_QUERY_COUNTERS = slice(7, 11)


def _boosted_model(value: Any, context: DigestContext) -> tuple[object, ...]:
    """Leave out the seeds that an unseeded model draws even where it has no use for them."""
    if value.random_state is not None or not hasattr(value, "_bin_mapper"):
        return context.split_object(value)
    state, mapper = context.attributes(value), context.attributes(value._bin_mapper)
    state["_bin_mapper"] = _without(mapper, "random_state")
    return type(value), _without(state, "_random_seed", "_feature_subsample_rng")


def _without(attributes: Attributes, *names: str) -> Attributes:
    return Attributes(item for item in attributes.items() if item[0] not in names)


def _search_tree(value: Any, context: DigestContext) -> tuple[object, ...]:
    """A KD-tree or ball tree counts its queries, and threads race to do so."""
    state = list(value.__getstate__())
    if len(state) == _TREE_STATE_LENGTH and all(type(n) is int for n in state[_QUERY_COUNTERS]):
        del state[_QUERY_COUNTERS]
    return type(value), Parts(state), context.attributes(value)


ADAPTER = Adapter(
    classes={
        "BaseHistGradientBoosting": Traits(split=_boosted_model),
        "BinaryTree32": Traits(split=_search_tree),
        "BinaryTree64": Traits(split=_search_tree),
        "Bunch": Traits(incidental=("_deprecated_key_to_warnings",)),
        "_BaseKMeans": Traits(incidental=("_n_threads",)),
        "_BinMapper": Traits(incidental=("n_threads", "max_n_threads")),
        "_VectorizerMixin": Traits(incidental=("_stop_words_id",)),
    },
    options=OptionAccess(
        read=lambda sklearn: sklearn.get_config(),
        defaults=lambda sklearn: dict(sklearn._config._global_config),
        write=lambda sklearn, options: sklearn.set_config(**options),
    ),
    non_setter_patterns=(r"sklearn\..*\.set_(output|params)$",),
    shows_its_files=True,
    keeps_no_state=True,
    only_stamps=True,
)
