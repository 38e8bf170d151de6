"""`gradkeel bench`: times gradkeel and other implementations of the same work in turn. See docs/performance.md.

__main__ and launch run in the command's process. torch_ranks and mpi_ranks are the ranks that it starts, which use
timer and workload. The two sides share plan, turns and results.
"""
