"""One step of a cell as a graph: tracing, lowering to blocks, derivatives and staging."""
