"""The kinds of a model's outputs. Each turns them into answers and grades those, without torch."""
