"""The contract between agents and learners: Avro schemas, spaces, records, framing and topic names."""
