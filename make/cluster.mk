.PHONY: test-cluster test-long bench-operator

CLUSTER := tests/rigs/cluster/cluster
CLUSTER_TESTS := $(BIN)/pytest --timeout 600 --durations 5
SHORT := tests/cluster --ignore tests/cluster/long

# With IMAGE and VLLM_IMAGE, the tests use the cluster that KUBECONFIG names. Otherwise they start one, as root.
test-cluster: $(VENV)/installed-dev
ifeq ($(origin IMAGE),command line)
	KVPOOL_TEST_IMAGE='$(IMAGE)' KVPOOL_TEST_VLLM_IMAGE='$(VLLM_IMAGE)' $(CLUSTER_TESTS) $(SHORT)
else
	tests/rigs/cluster/run $(CLUSTER_TESTS) $(SHORT)
	KVPOOL_CLUSTER_FAMILY=ipv6 tests/rigs/cluster/run $(CLUSTER_TESTS) tests/cluster/test_strangers.py
endif

# What CI has no time for. The rollouts and the router example print how many prompts hit.
test-long: $(VENV)/installed-dev .venv-routers/installed
	tests/rigs/cluster/run $(CLUSTER_TESTS) --timeout 1200 -rP tests/cluster/long

bench-operator: $(VENV)/installed-dev
	trap '$(CLUSTER) down' EXIT && $(CLUSTER) down && $(CLUSTER) up --api-only \
		&& $(CLUSTER) exec $(BIN)/python -m bench.operator_load
