"""The trainer and what it needs to know about a model."""
