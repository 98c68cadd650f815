"""Every size that the protocol bounds. docs/protocol.md lists them for producers."""

VERSION = 1

PREFIX_CHARS = 32
TENANT_BYTES = 64
MODEL_BYTES = 256
NAME_BYTES = 256  # a job's id or session, a run's name, a subscription's name

# A message over the server's max_payload (1 MiB by default) closes the connection for good, so
# anything larger than this travels through the object store.
INLINE_BYTES = 256 * 1024
BATCH_BYTES = 768 * 1024
BODY_BYTES = 16 * 1024 * 1024
RESULT_BYTES = 64 * 1024 * 1024

MESSAGES = 4096
CHOICES = 128  # `n`
SCORE_CHOICES = 1024
EMBED_INPUTS = 2048
RERANK_DOCUMENTS = 2048
STOP_STRINGS = 16
STOP_CHARS = 256
TOP_LOGPROBS = 20
LOGIT_BIASES = 1024
TOOLS = 128  # and the calls in one message
TOOLS_CHARS = 512 * 1024  # of their names, descriptions and schemas together
SCHEMA_CHARS = 128 * 1024  # of one JSON schema, without whitespace
SCHEMA_DEPTH = 48  # of its objects and arrays
METADATA_KEYS = 16
METADATA_CHARS = 512
TOKEN_COUNT = 2**31 - 1
ERROR_CHARS = 1000
