"""How many workers each model needs. All of it is policy: no I/O and no clock."""
