"""What runs a schedule: one interface, its implementations, and the choice between them."""
