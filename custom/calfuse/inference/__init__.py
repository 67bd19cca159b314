"""What a checkpoint describes, and the one way to run it."""
