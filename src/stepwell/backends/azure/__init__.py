"""These are the backends for Azure Machine Learning and Azure Batch.

`shared` has what both need in the driver, and `launcher` what both start on a node. Azure's SDKs
are imported only on use.
"""
