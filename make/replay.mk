.PHONY: test-install

# Apart from `make test`, since this route brings torch along with NIXL.
test-install: $(VENV)/installed-dev
	$(BIN)/pytest --timeout 900 tests/install
