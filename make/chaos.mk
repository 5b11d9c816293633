.PHONY: chaos test-chaos chaos-tools

# Only root can make network namespaces. For anyone else the run stays on loopback, and needs no tools.
chaos-tools:
	@[ "$$(id -u)" != 0 ] || { command -v tc && command -v nft; } >/dev/null || { apt-get update -qq \
		&& DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 install -qq -y iproute2 nftables; }

# Options go in CHAOS, as in: make chaos CHAOS='--seed 7 --faults 200'
chaos: $(VENV)/installed-dev chaos-tools
	$(BIN)/python -m tests.chaos $(CHAOS)

test-chaos: $(VENV)/installed-dev chaos-tools
	$(BIN)/python -m tests.chaos --seed 1 --faults 40 --hand-overs 4 --sidecars 3 --recovery-blocks 0
