PYTHON ?= python3
BIN := .venv/bin
FAISS := $(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),gpu,cpu)

SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
REDIS := $(CURDIR)/.venv/redis

.PHONY: serve test test-gpu redis

# Options go in ARGS, as in: make serve ARGS="--model resnet18.a1_in1k"
serve: .venv/.serve
	@$(BIN)/acclimate serve $(ARGS)

test: .venv/.test redis
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PATH="$$PATH:$(REDIS)/bin" $(BIN)/pytest $(ARGS)

# The tests start their own server, so only the program is needed.
redis: | $(BIN)/pip
	@PATH="$$PATH:$(REDIS)/bin" command -v redis-server >/dev/null \
	|| { command -v micromamba >/dev/null && micromamba create -y -p $(REDIS) -c conda-forge redis-server; } \
	|| { command -v brew >/dev/null && brew install redis; } \
	|| { $(SUDO) apt-get update && $(SUDO) apt-get install -y redis-server; }

# For a GPU machine: it needs neither images nor the default models' weights.
test-gpu: .venv/.test
	$(BIN)/pytest -k cuda
	$(BIN)/python -m benchmarks.speed --random-weights

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.serve: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[$(FAISS),corruptions]'
	@touch $@

.venv/.test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[$(FAISS),corruptions,dev]'
	@touch $@ .venv/.serve
