"""`headrace dashboard`: one read-only page."""
