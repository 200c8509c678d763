"""The CPU back end: plans, generated kernels, and the native driver that runs a schedule."""
