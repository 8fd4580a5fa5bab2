from stepwell.backends.azure.batch_account import AutoPool as AutoPool  # moved
from stepwell.backends.azure.batch_backend import AzureBatchTarget as AzureBatchTarget  # moved
