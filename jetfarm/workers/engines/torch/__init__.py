"""The built-in engine. `engine.TorchEngine` is the way in, and docs/engine.md is the manual."""
