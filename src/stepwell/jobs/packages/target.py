"""This is the driver's view of one target's packages."""

from pathlib import Path

from stepwell.config.targets import Target
from stepwell.jobs.packages.libraries import PackagedLibraries
from stepwell.jobs.packages.records import file_key
from stepwell.jobs.packages.resolution import lock_of
from stepwell.store.store import Store


class TargetPackages(PackagedLibraries):
    """This resolves the packages as it is made, and later puts them where jobs can get them."""

    def __init__(self, target: Target, root: Path, store: Store) -> None:
        super().__init__(lock_of(target, root, store), store.volume)
        self._root = root
        self._preamble: list[str] = []

    def preamble(self, *, is_here: bool, sees_files: bool) -> list[str]:
        """Give Python's first arguments for a job, once all is there that it will fetch."""
        from stepwell.jobs.packages.kit import Kit

        if not self._preamble:
            keys = {file_key(*each): each[0] for each in self.lock.files.items() if not sees_files}
            for key, size in zip(keys, self._volume.sizes([*keys]), strict=True):
                if size is None:
                    self._volume.upload(key, self._root / keys[key])
            kit = Kit(has_conda=bool(self.lock.conda))
            self._preamble = kit.preamble(None if is_here else self._volume)
        return self._preamble
