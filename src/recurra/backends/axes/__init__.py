"""Runs the schedule of a cell with axes, pass by pass, on a back end's `ScanProgram`s."""

from recurra.backends.axes.program import AxesProgram

__all__ = ["AxesProgram"]
