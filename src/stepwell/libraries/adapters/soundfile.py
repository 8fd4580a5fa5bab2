"""SoundFile. It opens audio files through libsndfile."""

from ..interface import Adapter, Taker, paths_given

ADAPTER = Adapter(
    keeps_no_state=True,
    shows_its_files=True,
    output_takers=(Taker("soundfile", "write", picks=paths_given(0, "file")),),
    path_takers=(Taker("soundfile", "_open", "SoundFile"),),
)
