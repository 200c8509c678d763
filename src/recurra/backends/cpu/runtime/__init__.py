"""Runs generated kernels: the entry points, the threads, and the launch of a call."""
