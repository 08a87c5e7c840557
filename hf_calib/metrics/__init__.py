"""Measures of how far probabilities can be trusted."""
