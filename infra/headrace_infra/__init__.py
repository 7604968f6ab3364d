"""Kafka clients, telemetry, child processes and the local broker."""
