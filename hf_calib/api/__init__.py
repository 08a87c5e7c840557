"""What follows training, for use from Python. The commands call these."""
