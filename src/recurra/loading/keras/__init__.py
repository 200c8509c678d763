"""Reads the files that Keras writes, without Keras and without running their code."""
