"""The Python hooks, and the journal that they share with the Linux watcher.

Child interpreters load this package by path and under another name, so it uses the standard
library and relative imports alone.
"""
