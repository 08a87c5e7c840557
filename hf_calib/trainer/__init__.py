"""The trainer, its parts, and the frame of a recipe."""
