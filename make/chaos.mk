.PHONY: chaos test-chaos chaos-tools

# Only root can make network namespaces and loop devices. For anyone else the run does without, and needs no tools.
chaos-tools:
	@[ "$$(id -u)" != 0 ] || { command -v tc && command -v nft && command -v mkfs.ext4 && command -v fincore; } >/dev/null \
		|| { apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 install -qq -y \
			iproute2 nftables e2fsprogs util-linux-extra; }

# Options go in CHAOS, as in: make chaos CHAOS='--seed 7 --faults 200'
chaos: $(VENV)/installed-dev chaos-tools
	$(BIN)/python -m tests.chaos $(CHAOS)

test-chaos: $(VENV)/installed-dev chaos-tools
	$(BIN)/python -m tests.chaos --seed 1 --faults 40 --hand-overs 4 --disk-cases 7 --sidecars 3 --recovery-blocks 0
