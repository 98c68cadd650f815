"""What the roles measure, and how it is written for Prometheus."""
