from stepwell.filesystems.paths import IGNORE_ALL as IGNORE_ALL  # moved
from stepwell.filesystems.paths import IGNORE_FILE as IGNORE_FILE  # moved
from stepwell.filesystems.paths import INTERNAL as INTERNAL  # moved
from stepwell.filesystems.paths import holds_only_runs as holds_only_runs  # moved
from stepwell.filesystems.paths import inside as inside  # moved
from stepwell.filesystems.paths import local_path as local_path  # moved
from stepwell.filesystems.paths import own_paths as own_paths  # moved
