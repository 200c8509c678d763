"""Takes a call from a layer to its back end, and joins it to autograd and the compilers."""
