"""This package reads, writes and lists files in folders, in buckets and on web servers.

A store lives on a `Volume`, which is a `FolderVolume` or a `BucketVolume`. A run reads its remote
inputs through `Remote`. obstore and the network are loaded only when a URL is used.
"""
