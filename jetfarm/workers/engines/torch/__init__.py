"""The built-in engine. `engine.start_engine` is the way in, and docs/engine.md is the manual."""
