"""`headrace demo`: the whole loop as real processes, watched from the terminal."""
