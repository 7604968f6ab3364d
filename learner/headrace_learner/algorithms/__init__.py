"""The maths: networks, losses and optimiser, with no I/O."""
