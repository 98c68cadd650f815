"""OpenAI's files and batches. All of their state is in NATS, so any gateway can take a batch over."""
