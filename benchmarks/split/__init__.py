"""One prefill and one decode worker beside two mixed ones."""
