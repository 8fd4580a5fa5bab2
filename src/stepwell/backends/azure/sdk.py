# ruff: noqa: I001
from stepwell.backends.azure.shared import AzureConnection as Connection  # moved
from stepwell.backends.common import Json as Json  # moved
from stepwell.backends.azure.shared import MANAGEMENT_SCOPE as MANAGEMENT_SCOPE  # moved
from stepwell.backends.azure.shared import REPEATABLE as REPEATABLE  # moved
from stepwell.backends.azure.shared import in_parallel as in_parallel  # moved
from stepwell.backends.azure.shared import azure_errors as translated  # moved

__all__ = ["MANAGEMENT_SCOPE", "REPEATABLE", "Connection", "Json", "in_parallel", "translated"]
