"""Steps whose values have axes: their operations, their derivative, and their free axes."""
