"""Looking into the log, and repairing it, from any machine. Needs no torch."""
