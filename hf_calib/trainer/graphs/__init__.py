"""Replaying a training step from CUDA graphs, so that the GPU need not wait for Python to launch each kernel."""
