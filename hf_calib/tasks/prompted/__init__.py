"""A language model as a classifier."""
