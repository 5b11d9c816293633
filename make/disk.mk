.PHONY: test-disk

# Live sidecars with disks. `make test` has no time for them.
test-disk: $(VENV)/installed-dev
	$(BIN)/pytest -n 3 --dist worksteal tests/disk
