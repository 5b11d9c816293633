.PHONY: storm test-storm

# Options go in STORM, as in: make storm STORM='--seed 7 --answers 300'
storm: $(VENV)/installed-dev engine-rig
	$(BIN)/python -m tests.storm $(STORM)

# The hybrid and the window model. The latter has no disks, since only then is it known to catch `--without live-table`.
test-storm: $(VENV)/installed-dev engine-rig
	$(BIN)/python -m tests.storm --seed 0 --answers 600
	$(BIN)/python -m tests.storm --seed 1 --answers 600 --no-disks
