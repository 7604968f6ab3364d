"""From Kafka to the durable store, and from the store to batches."""
