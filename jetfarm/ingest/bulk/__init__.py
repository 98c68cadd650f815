"""Runs over files: each row becomes a job, and the results come back in input order."""
