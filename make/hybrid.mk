.PHONY: bench-checkpoints

# The table of docs/hybrid-models.md.
bench-checkpoints: $(VENV)/installed-dev engine-rig
	$(BIN)/python -m bench.checkpoints
