"""`make bench`: the whole farm on the torch engine, against vLLM and against itself."""
