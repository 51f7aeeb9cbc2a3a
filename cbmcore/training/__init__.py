"""A network with its data, and the one training loop."""
