"""The CPU kernels, in TVMScript. Each function here makes a kernel for one shape.

All share one trick: where a tile would run over the end of an axis, it starts earlier and overlaps its neighbour.
The overlap is computed twice with the same result, and no loop needs a remainder.
"""
