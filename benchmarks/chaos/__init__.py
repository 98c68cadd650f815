"""`make chaos`: the promises under faults, the time of a failover, and memory over a long run."""
