"""What a model does, and how to reach into it."""
