from stepwell.backends.kubernetes.manifests import KubernetesTarget as KubernetesTarget  # moved
from stepwell.backends.kubernetes.manifests import Scalar as Scalar  # moved
