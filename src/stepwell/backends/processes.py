from stepwell.backends.common import log_tail as log_tail  # moved
from stepwell.backends.common import python_path as python_path  # moved
