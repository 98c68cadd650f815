"""Admits jobs, orders them, and packs them into batches against workers' leases."""
