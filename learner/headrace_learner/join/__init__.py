"""The joiner: decisions and their late rewards in, ordinary transitions out."""
