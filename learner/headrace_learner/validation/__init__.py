"""Judges a version before any agent has run it. Needs no torch."""
