"""Two outputs of the same input, side by side: how far they agree, and which is right more often."""
