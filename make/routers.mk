ROUTERS := .venv-routers

.PHONY: test-routers

# As root, since Dynamo's indexer listens on all addresses and so gets a network namespace.
test-routers: $(VENV)/installed-dev $(ROUTERS)/installed chaos-tools engine-rig
	$(BIN)/pytest --timeout 900 -rP --show-capture=stdout tests/routers

$(ROUTERS)/installed: tests/routers/requirements.txt
	$(PYTHON) -m venv $(ROUTERS)
	$(ROUTERS)/bin/python -m pip install --quiet --disable-pip-version-check --no-deps --no-compile -r $<
	touch $@
