"""The tasks: each reads one kind of data, and runs one kind of model on it."""
