"""Other systems' weight layouts, each read into a spec and the weights that it names."""
