"""Argument checks, limits, timing, and all that asks the operating system."""
