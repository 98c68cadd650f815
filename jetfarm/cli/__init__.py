"""The commands, and the launcher of the one-machine farm."""
