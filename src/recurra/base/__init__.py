"""Argument checks, limits, memory, timing, and all that asks the operating system."""
