"""`Checkpointer` and `load_checkpoint`: the side of snapshots that knows PyTorch. See docs/checkpoints.md."""
