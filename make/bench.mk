PEERS := .venv-peers

.PHONY: bench bench-docs test-bench bench-tools

# ARGS are options of `python -m bench`, such as ARGS='--rows local,peer'.
bench: $(VENV)/installed-dev $(PEERS)/installed engine-rig chaos-tools bench-tools
	$(ENGINE) exec hf download --quiet HuggingFaceTB/SmolLM2-135M-Instruct --exclude '*/*' --exclude '*.bin'
	$(BIN)/python -m bench $(ARGS)

# With ARGS=--update, the page keeps the rows that were not measured.
bench-docs: $(VENV)/installed
	$(BIN)/python -m bench.document build/bench.json $(ARGS)

# At a tiny size, and without the peers, whose faults must not fail kvpool's tests.
test-bench: $(VENV)/installed-dev engine-rig chaos-tools bench-tools
	$(BIN)/pytest --timeout 600 tests/benchmark

bench-tools:
	@command -v fio >/dev/null || { apt-get update -qq \
		&& DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 install -qq -y --no-install-recommends fio; }

# --no-deps keeps out the CUDA libraries that LMCache asks for and does not use on a CPU.
$(PEERS)/installed: bench/requirements-peers.txt
	PATH=$$PATH:/sbin ldconfig -p | grep -q libibverbs.so.1 && command -v ip >/dev/null \
		|| { apt-get update -qq && apt-get install -qqy iproute2 libibverbs1 libcurl4 libnuma1; }
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet --disable-pip-version-check --no-deps --no-compile -r $<
	touch $@
