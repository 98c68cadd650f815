"""What metrics cost the farm."""
