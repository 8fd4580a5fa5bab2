"""Makes digests of the project code and the global values that a step can reach.

`reader` walks the graph that `links` defines. `names` and `toplevel` read its nodes, from live
objects (`describer`, `objects`) and from source (`modules`, `statements`, `syntax`, `bytecode`).
"""
