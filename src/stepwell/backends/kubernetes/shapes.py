from stepwell.backends.common import Json as Json  # moved
from stepwell.backends.kubernetes.manifests import listed as listed  # moved
from stepwell.backends.kubernetes.manifests import resources as resources  # moved
from stepwell.backends.kubernetes.manifests import secrets as secrets  # moved
from stepwell.backends.kubernetes.manifests import tolerations as tolerations  # moved
from stepwell.backends.kubernetes.manifests import volumes as volumes  # moved
