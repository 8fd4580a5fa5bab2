from stepwell.filesystems.folder import hand_down as hand_down  # moved
from stepwell.filesystems.folder import is_private as is_private  # moved
from stepwell.filesystems.folder import make_folder as make_folder  # moved
from stepwell.filesystems.folder import make_private as make_private  # moved
from stepwell.filesystems.folder import share as share  # moved
from stepwell.filesystems.folder import sharing_group as sharing_group  # moved
