"""The torch engine for a model that embeds. docs/embeddings.md is the manual."""
