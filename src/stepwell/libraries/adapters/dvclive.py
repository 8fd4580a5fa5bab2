"""DVCLive. Its folder is an output like any other, and what it tells git and DVC is logging."""

from ..interface import Adapter, Taker, paths_given

_TO_DVC = "_init_dvc _init_studio cache make_dvcyaml post_data_to_studio save_dvc_exp log_artifact"

ADAPTER = Adapter(
    is_quiet=True,
    only_stamps=True,
    sweepers=("_init_cleanup",),
    muted=(Taker("dvclive.live", _TO_DVC, "Live"),),
    upload_takers=(Taker("dvclive.live", "log_artifact", "Live", paths_given(1, "path")),),
)
