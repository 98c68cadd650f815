"""The torch engine for a model that embeds or reranks. docs/embeddings.md and docs/reranking.md are the manuals."""
