PYTHON ?= python3
BIN := .venv/bin
FAISS := $(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),gpu,cpu)

.PHONY: serve test

# Options go in ARGS, as in: make serve ARGS="--model resnet18.a1_in1k"
serve: .venv/.serve
	@$(BIN)/acclimate serve $(ARGS)

test: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.serve: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[$(FAISS),corruptions]'
	@touch $@

.venv/.test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[$(FAISS),corruptions,dev]'
	@touch $@ .venv/.serve
