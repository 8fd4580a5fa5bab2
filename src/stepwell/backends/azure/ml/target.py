from stepwell.backends.azure.ml_backend import AzureMlTarget as AzureMlTarget  # moved
