"""Decides which of a script's training runs this is, and so which checkpoints are its own."""
