"""Speculation: two drafters, and the controller that decides what is worth drafting."""
