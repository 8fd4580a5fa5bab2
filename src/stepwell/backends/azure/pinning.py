from stepwell.backends.azure.shared import AZURE_REGISTRY as AZURE_REGISTRY  # moved
from stepwell.backends.azure.shared import pin_image as pin  # moved

__all__ = ["AZURE_REGISTRY", "pin"]
