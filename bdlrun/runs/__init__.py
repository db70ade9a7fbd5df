"""A run on disk: its folder, its checkpoints, its posterior, and the loop that fills them."""
