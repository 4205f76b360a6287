IS_RECENT := -c 'import sys; sys.exit(sys.version_info < (3, 11))'
PYTHON ?= $(shell for each in python3 python3.13 python3.12 python3.11 python3.14; do \
	$$each $(IS_RECENT) 2>/dev/null && echo $$each && exit; done; echo python3)
BIN := .venv/bin
FAISS := $(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),gpu,cpu)

SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
TOOLS := $(CURDIR)/.venv/tools
WITH_TOOLS := PATH="$$PATH:$(TOOLS)/bin"
# Three workers, since many tests wait for a server. Each has one thread, or their OpenMP threads
# would spin on each other's cores. And freed tensors stay with the process, or page faults would
# take a tenth of the time.
WORKERS := OMP_NUM_THREADS=1 MALLOC_MMAP_THRESHOLD_=1000000000 MALLOC_TRIM_THRESHOLD_=1000000000

.PHONY: serve test test-gpu test-image tools constraints

# Options go in ARGS, as in: make serve ARGS="--model resnet18.a1_in1k"
serve: .venv/.serve
	@$(BIN)/acclimate serve $(ARGS)

test: .venv/.test tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(WITH_TOOLS) $(WORKERS) $(BIN)/pytest -n 3 --dist=worksteal $(ARGS)

# The tests start their own servers, so only the programs are needed. All but Redis are optional.
tools: | $(BIN)/pip
	@test -d $(TOOLS) || ! command -v micromamba >/dev/null \
	|| micromamba create -qy -p $(TOOLS) -c conda-forge redis-server docker-compose actionlint
	@$(WITH_TOOLS) command -v redis-server >/dev/null \
	|| { command -v brew >/dev/null && brew install redis; } \
	|| { $(SUDO) apt-get update && $(SUDO) apt-get install -y redis-server; }

# For a GPU machine: it needs neither images nor the default models' weights.
test-gpu: .venv/.test
	$(BIN)/python -c "import torch; torch.cuda.init()"
	$(BIN)/pytest -k cuda
	$(BIN)/python -m benchmarks.speed --random-weights

# The Dockerfile's install steps and command, in a new environment, with no Docker.
test-image: .venv/.test
	$(BIN)/pytest -m image

# Secrets for Docker Compose. An existing file is left as it is.
.env:
	@umask 077; for name in ACCLIMATE_API_KEY REDIS_PASSWORD GRAFANA_PASSWORD; do \
	secret=$$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n'); echo "$$name=$$secret"; done > $@

# Pins what the images install. ARGS=--upgrade moves the pins.
constraints: .venv/.test
	$(BIN)/uv pip compile -q pyproject.toml -o deploy/constraints.txt --no-header --no-annotate \
	--python-version 3.11 --python-platform x86_64-manylinux_2_36 \
	$(addprefix --extra ,cpu gpu corruptions onnx transformers ray) $(ARGS)

$(BIN)/pip:
	@$(PYTHON) $(IS_RECENT) || { echo "acclimate needs Python 3.11 or later, and $(PYTHON) is not. \
	Install one, and name it, as in: make serve PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.serve: pyproject.toml | $(BIN)/pip
	@$(BIN)/python $(IS_RECENT) \
	|| { echo "The Python in .venv is older than 3.11: delete .venv, and try again." >&2; exit 1; }
	$(BIN)/pip install -e '.[$(FAISS),corruptions,onnx,transformers]'
	@touch $@

.venv/.test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[$(FAISS),corruptions,dev]'
	@touch $@ .venv/.serve
