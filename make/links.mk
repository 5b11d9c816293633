.PHONY: test-slow-links

# As root, since each pod gets a network namespace whose link `tc` limits.
test-slow-links: $(VENV)/installed-dev chaos-tools engine-rig
	$(BIN)/pytest --timeout 600 tests/links
