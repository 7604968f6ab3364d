"""Checkpoints: written to several places, thinned out with age, and resumed from."""
