"""`make gpu-check`: checks and times the CUDA kernels on a GPU. See docs/reference/backends.md."""
