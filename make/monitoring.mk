MONITORING_TOOLS := $(VENV)/monitoring

.PHONY: test-monitoring screenshot

$(MONITORING_TOOLS)/installed: tests/monitoring/install tests/monitoring/requirements.txt | $(VENV)/installed-dev
	$(PIP) -r tests/monitoring/requirements.txt
	tests/monitoring/install $(MONITORING_TOOLS)
	touch $@

# The page in Chromium, and the chart's dashboard and alerts against a Prometheus that scrapes a live pool.
test-monitoring: $(VENV)/installed-dev $(MONITORING_TOOLS)/installed
	PATH="$(abspath $(MONITORING_TOOLS))/bin:$$PATH" $(BIN)/pytest tests/monitoring

screenshot: $(VENV)/installed-dev $(MONITORING_TOOLS)/installed
	$(BIN)/python -m tests.monitoring.screenshot docs/images/page.png
