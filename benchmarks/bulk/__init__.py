"""`jetfarm run` on large files with an engine that does nothing, beside the same farm fed by the SDK."""
