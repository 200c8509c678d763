"""A stack of layers as data: its Spec, its schedule, and the transforms of a schedule."""
