"""Losses and priors, in plain PyTorch."""
