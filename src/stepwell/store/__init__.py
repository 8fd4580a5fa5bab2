"""The store keeps results, runs and their files in a folder or a bucket. Start at `store.Store`."""
