"""Compiles a built-in algorithm's updates for this CPU, in a child process, while training goes on without them."""
