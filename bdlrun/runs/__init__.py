"""What a run keeps in its folder: its identity, checkpoints, draws and outputs."""
