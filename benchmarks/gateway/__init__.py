"""The gateway beside LiteLLM's proxy, and with many streams open."""
