"""What a run remembers: its history, its edits and snapshots of its state."""
