"""Rounds, checkpoints, the journal and the service that runs them."""
