.PHONY: test-cluster bench-operator

CLUSTER := tests/rigs/cluster/cluster
CLUSTER_TESTS := $(BIN)/pytest --timeout 600 --durations 5

# With IMAGE and VLLM_IMAGE, the tests use the cluster that KUBECONFIG names. Otherwise they start one, as root.
test-cluster: $(VENV)/installed-dev
ifeq ($(origin IMAGE),command line)
	KVPOOL_TEST_IMAGE='$(IMAGE)' KVPOOL_TEST_VLLM_IMAGE='$(VLLM_IMAGE)' $(CLUSTER_TESTS) tests/cluster
else
	tests/rigs/cluster/run $(CLUSTER_TESTS) tests/cluster
	KVPOOL_CLUSTER_FAMILY=ipv6 tests/rigs/cluster/run $(CLUSTER_TESTS) tests/cluster/test_strangers.py
endif

bench-operator: $(VENV)/installed-dev
	trap '$(CLUSTER) down' EXIT && $(CLUSTER) down && $(CLUSTER) up --api-only \
		&& $(CLUSTER) exec $(BIN)/python -m bench.operator_load
