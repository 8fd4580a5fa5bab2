from stepwell.filesystems.paths import local_path as local_path  # moved
from stepwell.filesystems.volume import open_volume as open_volume  # moved
