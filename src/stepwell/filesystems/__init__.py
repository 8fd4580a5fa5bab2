"""Bytes in folders and buckets, and listings of both."""
