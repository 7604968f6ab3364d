"""One Apache Kafka node on loopback, run from the official jars."""
