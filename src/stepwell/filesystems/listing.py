from stepwell.filesystems.patterns import list_local as list_local  # moved
from stepwell.filesystems.patterns import local_folder as local_folder  # moved
from stepwell.filesystems.patterns import select_local as select_local  # moved
