"""The arguments and the output that several commands share."""
