ENGINE := tests/rigs/engine/engine

RELEASES = $(shell $(ENGINE) releases)
MARK = conformance
# The window model, and the dense one with adapters in prefill and decode.
ROUNDS = --seed 1 --seed 2 --answers 300

.PHONY: engine-rig test-engine test-releases test-older-releases test-conformance bench-prefill-decode

engine-rig:
	$(ENGINE) install
	$(ENGINE) models

# Real vLLM on the CPU. The copies and the ranks are tested where torch and vLLM are: in the rig.
test-engine: $(VENV)/installed-dev engine-rig
	PYTHONPATH=client $(ENGINE) exec pytest --noconftest -p no:cacheprovider tests/gpu tests/ranks
	$(BIN)/pytest --timeout 900 tests/engine

# Choose some with RELEASES='0.31.0 0.35.0'. A release that fails does not stop the others.
test-releases:
	failed=; for release in $(RELEASES); do \
		KVPOOL_ENGINE_VLLM=$$release $(MAKE) test-conformance || failed="$$failed $$release"; \
	done; [ -z "$$failed" ] || { echo "Failed on vLLM$$failed" >&2; exit 1; }

test-older-releases:
	$(MAKE) test-releases RELEASES='0.31.0 0.35.0' MARK=smoke ROUNDS='--seed 1 --answers 200'

# On the release that KVPOOL_ENGINE_VLLM names.
test-conformance: $(VENV)/installed-dev engine-rig
	$(BIN)/pytest --timeout 900 -m $(MARK) tests/engine
	$(BIN)/python -m tests.storm $(ROUNDS)

bench-prefill-decode: $(VENV)/installed-dev engine-rig
	$(BIN)/python -m bench.prefill_decode
