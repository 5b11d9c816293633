ENGINE := tests/rigs/engine/engine

.PHONY: engine-rig test-engine bench-prefill-decode

engine-rig:
	$(ENGINE) install
	$(ENGINE) models

# Real vLLM on the CPU. The copies and the ranks are tested where torch and vLLM are: in the rig.
test-engine: $(VENV)/installed-dev engine-rig
	PYTHONPATH=client $(ENGINE) exec pytest --noconftest -p no:cacheprovider tests/gpu tests/ranks
	$(BIN)/pytest --timeout 900 tests/engine

bench-prefill-decode: $(VENV)/installed-dev engine-rig
	$(BIN)/python -m bench.prefill_decode
