VERSION := $(shell read version < $(dir $(MAKEFILE_LIST)).python-version; echo $$version)
IS_SUPPORTED := -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(VERSION)")'
PYTHON ?= $(shell python3 $(IS_SUPPORTED) 2>/dev/null && echo python3 || echo python$(VERSION))
BIN := .venv/bin
FAISS := $(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),gpu,cpu)

SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
TOOLS := $(CURDIR)/.venv/tools
WITH_TOOLS := PATH="$$PATH:$(TOOLS)/bin:$(CURDIR)/.venv/mlserver/bin"
# Three workers, since many tests wait for a server. Each has one thread, or their OpenMP threads
# would spin on each other's cores. And freed tensors stay with the process, or page faults would
# take a tenth of the time.
WORKERS := OMP_NUM_THREADS=1 MALLOC_MMAP_THRESHOLD_=1000000000 MALLOC_TRIM_THRESHOLD_=1000000000

.PHONY: serve test test-gpu test-image test-container tools constraints check-python

# Options go in ARGS, as in: make serve ARGS="--model resnet18.a1_in1k"
serve: .venv/.serve
	@$(BIN)/acclimate serve $(ARGS)

test: .venv/.test tools .venv/mlserver/bin/mlserver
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

# A model server for the tests, apart because it pins an older FastAPI. It works on this Python,
# though it does not say so, and only uv overlooks that.
.venv/mlserver/bin/mlserver: | .venv/.test
	$(BIN)/uv venv -q --clear --python $(BIN)/python .venv/mlserver
	$(BIN)/uv pip install -q --system-certs --only-binary :all: --python .venv/mlserver 'mlserver>=1.7'

# For a GPU machine: it needs neither images nor the default models' weights.
test-gpu: .venv/.test
	$(BIN)/python -c "import torch; torch.cuda.init()"
	$(BIN)/pytest -k cuda
	$(BIN)/python -m benchmarks.speed --random-weights

# The Dockerfile's install steps and command, in a new environment, with no Docker.
test-image: .venv/.test
	$(BIN)/pytest -m image

# Builds the cpu image with buildah on a base from debootstrap, and serves from it. It needs root.
# BUILD_ARGS go to `buildah build`.
test-container: .venv/.test
	$(BIN)/pytest -m container tests/test_container.py

# Secrets for Docker Compose. An existing file is left as it is.
.env:
	@umask 077; for name in ACCLIMATE_API_KEY REDIS_PASSWORD GRAFANA_PASSWORD; do \
	secret=$$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n'); echo "$$name=$$secret"; done > $@

# Pins what the images install. ARGS=--upgrade moves the pins.
constraints: .venv/.test
	$(BIN)/uv pip compile -q pyproject.toml -o deploy/constraints.txt --no-header --no-annotate \
	--python-version $(VERSION) --python-platform x86_64-manylinux_2_36 \
	$(addprefix --extra ,cpu gpu corruptions onnx transformers ray) $(ARGS)

$(BIN)/pip:
	@$(PYTHON) $(IS_SUPPORTED) 2>/dev/null || { echo "acclimate needs Python $(VERSION). \
	Install it. If it is not on your PATH, name it: make serve PYTHON=/path/to/python" >&2; exit 1; }
	$(PYTHON) -m venv .venv

check-python: | $(BIN)/pip
	@$(BIN)/python $(IS_SUPPORTED) \
	|| { echo "The Python in .venv is not $(VERSION): delete .venv, and try again." >&2; exit 1; }

.venv/.serve: pyproject.toml | check-python
	$(BIN)/pip install -e '.[$(FAISS),corruptions,onnx,transformers]'
	@touch $@

.venv/.test: pyproject.toml | check-python
	$(BIN)/pip install -e '.[$(FAISS),corruptions,dev]'
	@touch $@ .venv/.serve
