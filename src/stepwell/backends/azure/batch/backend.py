from stepwell.backends.azure.batch_backend import AzureBatchBackend as AzureBatchBackend  # moved
