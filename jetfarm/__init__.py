"""A batch inference farm on NATS JetStream."""
