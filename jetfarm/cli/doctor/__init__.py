"""`jetfarm doctor`: whether a farm would run here, and if not, what to do."""
