"""OpenAI's API over HTTP. A gateway keeps nothing of its own, so any number can run side by side."""
