"""Keeps bad versions from the fleet: canaries, and the evidence that decides them."""
