"""What every role agrees on: messages, subjects and limits. docs/protocol.md describes them."""
