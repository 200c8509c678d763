"""The CUDA back end: schedules as generated kernels around a host framework's products."""
