"""The machinery of `scan`: it records a step, translates it into a graph, and runs that."""
