"""SoundFile. It opens audio files through libsndfile."""

from ..interface import Adapter, Taker

ADAPTER = Adapter(
    keeps_no_state=True,
    shows_its_files=True,
    path_takers=(Taker("soundfile", "_open", "SoundFile"),),
)
