# Each target does its own set-up. PYTHON=... picks the interpreter for .venv; ARGS=... goes to pytest or the benchmark.

BIN := .venv/bin
INSTALLED := .venv/.installed
BUILD_INPUTS := pyproject.toml $(wildcard setup.py) $(shell find jetfarm -name '*.[ch]')

.PHONY: help demo test test-vllm lint bench bench-vllm bench-latency bench-load bench-fleet chaos setup

help:
	@echo 'make demo           run a real model through a whole farm, and show the bill'
	@echo 'make test           run the tests'
	@echo 'make test-vllm      run the tests that need real vLLM, in a venv of its own'
	@echo 'make lint           run ruff, mypy and import-linter'
	@echo 'make bench          time the farm on the torch engine against vLLM'
	@echo 'make bench-vllm     time the farm on vLLM against vLLM alone'
	@echo 'make bench-latency  time interactive jobs behind a bulk backlog'
	@echo 'make bench-load     measure the overhead, memory and fairness of the farm itself'
	@echo 'make bench-fleet    simulate the dispatcher on up to 1,000 workers'
	@echo 'make chaos          kill and freeze every part of a cluster under load, and check the promises'
	@echo 'make setup          only create .venv and find nats-server'

demo: setup
	$(BIN)/python examples/demo.py

# Three at a time, since many tests spend theirs waiting for a lease or an outage to pass.
test: setup
	$(BIN)/python -m pytest -n 3 --dist worksteal $(ARGS)

# In one process, so that the tests share their engines. Each takes long to start, and longer with no bytecode.
test-vllm: setup
	python=$$($(BIN)/python scripts/install_vllm.py) && \
		PYTHONDONTWRITEBYTECODE= "$$python" -m pytest -m vllm $(or $(ARGS),tests/workers/engines)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m benchmarks.speed $(ARGS)

bench-vllm: setup
	$(BIN)/python -m benchmarks.on_vllm $(ARGS)

bench-latency: setup
	$(BIN)/python -m benchmarks.interactive $(ARGS)

bench-load: setup
	$(BIN)/python -m benchmarks.load $(ARGS)

bench-fleet: setup
	$(BIN)/python -m benchmarks.fleet $(ARGS)

chaos: setup
	$(BIN)/python -m benchmarks.chaos $(ARGS)

setup: $(INSTALLED)
	@$(BIN)/python scripts/ensure_nats_server.py

# torch goes first, pinned to the release that the tests and the benchmark are run on.
$(INSTALLED): $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/python -m pip install --disable-pip-version-check torch==2.13.0
	$(BIN)/python -m pip install --disable-pip-version-check -e '.[dev]'
	@touch $@

$(BIN)/pip:
	@scripts/create-venv .venv $(PYTHON)
