"""Turning rows into batches."""
