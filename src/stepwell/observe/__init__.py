"""This package sees what a running step does, and `reuse` decides what that means.

The Python `hooks` and the `linux` tracer write events to a journal. `watch` starts and ends that
for each task, and gives an `Observation`.
"""
