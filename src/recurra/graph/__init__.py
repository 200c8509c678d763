"""One step of a cell as a graph: its operations, tracing, lowering, derivatives and staging."""
