"""NATS behind our own verbs. No other package imports nats."""
