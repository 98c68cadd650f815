"""Autoscaling beside fixed fleets, in simulation."""
