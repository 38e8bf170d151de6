"""Where a Checkpointer's saves are kept: in the sidecar's memory and on disk. See docs/checkpoints.md.

Nothing in this package looks inside a part or imports PyTorch, so the program that the launcher runs at its exit
starts at once.
"""
