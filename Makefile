# Each target does its own set-up. PYTHON=... picks the interpreter for .venv; ARGS=... goes to pytest or the benchmark.

# Tests and benchmarks start hundreds of processes, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
INSTALLED := .venv/.installed
TRITON := .venv/triton/.installed
SENTENCE_TRANSFORMERS := .venv/sentence-transformers/.installed
LM_EVAL := .venv/lm-eval/.installed
BUILD_INPUTS := pyproject.toml $(wildcard setup.py) $(shell find jetfarm -name '*.[ch]')

.PHONY: help demo test test-setup test-vllm lint bench bench-vllm bench-gpu bench-embed bench-latency bench-split bench-schema bench-load bench-metrics bench-gateway bench-bulk bench-fleet bench-scale chaos setup

help:
	@echo 'make demo           run a real model through a whole farm, and show the bill'
	@echo 'make test           run the tests'
	@echo 'make test-vllm      run the tests that need real vLLM, in a venv of its own'
	@echo 'make lint           run ruff, mypy and import-linter'
	@echo 'make bench          time the farm on the torch engine against vLLM'
	@echo 'make bench-vllm     time the farm on vLLM against vLLM alone'
	@echo 'make bench-gpu      time the torch engine on a GPU against transformers, and vLLM if it is installed'
	@echo 'make bench-embed    time `jetfarm embed` against sentence-transformers'
	@echo 'make bench-latency  time interactive jobs behind a bulk backlog'
	@echo 'make bench-split    time live streams beside long prompts, with prefill split from decode and not'
	@echo 'make bench-schema   time the same prompts with a JSON schema and without'
	@echo 'make bench-load     measure the overhead, memory and fairness of the farm itself'
	@echo 'make bench-metrics  measure what recording and scraping metrics cost the farm'
	@echo 'make bench-gateway  time the gateway against the LiteLLM proxy, and hold 2,000 streams open'
	@echo 'make bench-bulk     time jetfarm run on a million rows against the farm itself'
	@echo 'make bench-fleet    simulate the dispatcher on up to 1,000 workers'
	@echo 'make bench-scale    simulate autoscaling beside fixed fleets'
	@echo 'make chaos          kill and freeze every part of a cluster under load, and check the promises'
	@echo 'make setup          only create .venv and find nats-server'

demo: setup
	$(BIN)/python examples/demo.py

# Five files at a time, since many tests spend theirs waiting for a lease or an outage to pass.
test: test-setup
	$(BIN)/python -m pytest -n 5 --dist loadfile --no-loadscope-reorder $(ARGS)

test-setup: setup $(TRITON) $(SENTENCE_TRANSFORMERS) $(LM_EVAL)

# In one process, so that the tests share their engines. Each takes long to start.
test-vllm: setup
	python=$$($(BIN)/python scripts/install_vllm.py) && \
		"$$python" -m pytest -m vllm $(or $(ARGS),tests/workers/engines)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m benchmarks.speed $(ARGS)

bench-vllm: setup
	$(BIN)/python -m benchmarks.on_vllm $(ARGS)

# It needs a CUDA build of torch and no network, so it sets nothing up. Unless .venv sees a GPU, python3 runs it.
bench-gpu:
	@python=python3; \
	! $(BIN)/python -c 'import torch; assert torch.cuda.is_available()' 2>/dev/null || python=$(BIN)/python; \
	python3 -c 'import torch' 2>/dev/null || ! test -x $(BIN)/python || python=$(BIN)/python; \
	$(or $(PYTHON),$$python) -m benchmarks.gpu $(ARGS)

bench-embed: setup $(SENTENCE_TRANSFORMERS)
	$(BIN)/python -m benchmarks.embed $(ARGS)

bench-latency: setup
	$(BIN)/python -m benchmarks.interactive $(ARGS)

bench-split: setup
	$(BIN)/python -m benchmarks.split $(ARGS)

bench-schema: setup
	$(BIN)/python -m benchmarks.schema $(ARGS)

bench-load: setup
	$(BIN)/python -m benchmarks.load $(ARGS)

bench-metrics: setup
	$(BIN)/python -m benchmarks.metrics $(ARGS)

bench-gateway: setup
	$(BIN)/python -m benchmarks.gateway $(ARGS)

bench-bulk: setup
	$(BIN)/python -m benchmarks.bulk $(ARGS)

bench-fleet: setup
	$(BIN)/python -m benchmarks.fleet $(ARGS)

bench-scale: setup
	$(BIN)/python -m benchmarks.scale $(ARGS)

chaos: setup
	$(BIN)/python -m benchmarks.chaos $(ARGS)

setup: $(INSTALLED)
	@$(BIN)/python scripts/ensure_nats_server.py

# torch goes first, pinned to the release that the tests and the benchmark are run on.
$(INSTALLED): $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/python -m pip install --disable-pip-version-check torch==2.13.0
	$(BIN)/python -m pip install --disable-pip-version-check -e '.[dev]'
	@touch $@

# For the GPU tests, unless torch has brought its own. It has wheels only for Linux, and gets a folder of its own
# because torch imports it wherever it finds it, which slows every worker's start.
$(TRITON): | $(INSTALLED)
	test "$$(uname)" != Linux || $(BIN)/python -c 'import triton' 2>/dev/null || \
		$(BIN)/python -m pip install --disable-pip-version-check --no-deps --upgrade --target $(@D) triton==3.9.0
	@mkdir -p $(@D) && touch $@

# The peer of the embedding tests and benchmark. It too gets a folder, because transformers imports scikit-learn and
# scipy wherever it finds them. Its other dependencies are .venv's own, so pip must not bring another torch.
$(SENTENCE_TRANSFORMERS): | $(INSTALLED)
	$(BIN)/python -m pip install --disable-pip-version-check --upgrade --target $(@D) scikit-learn
	$(BIN)/python -m pip install --disable-pip-version-check --upgrade --target $(@D) --no-deps sentence-transformers==6.3.0
	@touch $@

# A client of the gateway's tests. It gets only what its API backend imports; its tasks and metrics would need far more.
$(LM_EVAL): | $(INSTALLED)
	$(BIN)/python -m pip install --disable-pip-version-check --upgrade --target $(@D) requests tenacity
	$(BIN)/python -m pip install --disable-pip-version-check --upgrade --target $(@D) --no-deps --no-compile lm_eval==0.4.13
	@touch $@

$(BIN)/pip:
	@scripts/create-venv .venv $(PYTHON)
