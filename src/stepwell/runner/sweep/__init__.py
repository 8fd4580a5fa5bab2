"""A sweep is several runs side by side, each in a process of its own.

Their `Arbiter` hands out the machine, and keeps apart the steps that share a key or a file. Each
run's `SweepGate` asks it before a node is looked up, and before a batch starts.
"""
