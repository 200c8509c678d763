"""What NumPy users hold: Net, Stream and SeqData, and the binding of their arguments."""
