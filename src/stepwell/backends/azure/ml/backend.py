from stepwell.backends.azure.ml_backend import AzureMlBackend as AzureMlBackend  # moved
