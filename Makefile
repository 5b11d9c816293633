PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps

.PHONY: install demo test test-unit lint test-python314 protos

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
	$(BIN)/kvpool replay demo --tokens 512k --disk-tokens 3584k --policy two-class

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff check --preview --select PLC2701 bench cli client common metaserver operator sidecar
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -n 3 --dist worksteal

test-unit: $(VENV)/installed-dev
	$(BIN)/pytest tests/unit

# vLLM's image has Python 3.14, so the client's tests run there too. It comes from conda-forge.
.venv-314/installed: requirements.txt requirements-dev.txt pyproject.toml
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-314 --channel conda-forge python=3.14 pip
	.venv-314/bin/python -m pip install --quiet --no-deps -r requirements.txt --editable .
	.venv-314/bin/python -m pip install --quiet -c requirements-dev.txt pytest pytest-timeout hypothesis
	touch $@

test-python314: .venv-314/installed
	.venv-314/bin/pytest tests/live/test_client.py tests/live/test_pool_format.py tests/unit/client/test_keys.py

protos: $(VENV)/installed-dev
	PATH=$(BIN):$$PATH $(BIN)/python -m grpc_tools.protoc -I common --python_out=common --mypy_out=common \
		--grpc_python_out=common --mypy_grpc_out=common common/kvpool_common/api/proto/*.proto

include $(wildcard make/*.mk)
