"""Logs and traces: what lets an operator follow one job through the roles."""
