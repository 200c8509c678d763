"""Reads the files that PyTorch writes, without PyTorch and without running their code."""
