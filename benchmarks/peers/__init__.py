"""The peers' sides. Each module runs in its peer's own environment, and imports nothing of Headrace."""
