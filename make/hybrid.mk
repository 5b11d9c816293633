.PHONY: bench-checkpoints

# The table of decode checkpoints in docs/evidence/published-run.md.
bench-checkpoints: $(VENV)/installed-dev engine-rig
	$(BIN)/python -m bench.checkpoints
