"""Runs CUDA code on a CPU, and reports the uses of memory that a GPU would be free to reorder.

Every operator really runs at once, so results are right even where a wait is missing. `pretend.pretend_gpu` starts it.
"""
