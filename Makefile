PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps

.PHONY: install demo test lint test-python314 protos

install: $(VENV)/installed

# The pins are complete, so --no-deps is safe. It keeps NIXL from bringing torch and CUDA.
$(VENV)/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) -r requirements.txt
	$(PIP) --editable .
	touch $@

$(VENV)/installed-dev: requirements-dev.txt $(VENV)/installed
	$(PIP) -r requirements-dev.txt
	touch $@

demo: $(VENV)/installed
	$(BIN)/kvpool replay demo

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -n 3 --dist worksteal

# vLLM's image has Python 3.14. The client runs there with numpy and msgspec alone, against this venv's daemons.
test-python314: $(VENV)/installed-dev
	tests/rigs/python314

protos: $(VENV)/installed-dev
	PATH=$(BIN):$$PATH $(BIN)/python -m grpc_tools.protoc -I common --python_out=common --mypy_out=common \
		--grpc_python_out=common --mypy_grpc_out=common common/kvpool_common/proto/*.proto

include $(wildcard make/*.mk)
