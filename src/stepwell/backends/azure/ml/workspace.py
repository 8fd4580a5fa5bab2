from stepwell.backends.azure.ml_backend import Workspace as Workspace  # moved
from stepwell.backends.azure.ml_backend import find_workspace as find_workspace  # moved
from stepwell.backends.azure.ml_backend import open_client as open_client  # moved
