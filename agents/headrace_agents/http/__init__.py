"""`headrace serve`: decisions and rewards over HTTP."""
