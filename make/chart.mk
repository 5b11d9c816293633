CHART_TOOLS := $(VENV)/chart

.PHONY: test-chart

$(CHART_TOOLS)/installed: make/chart.mk | $(VENV)/installed-dev
	micromamba create --quiet --yes --prefix $(abspath $(CHART_TOOLS)) --channel conda-forge kubernetes-helm=4.2 actionlint shellcheck
	touch $@

# What Helm makes of each value, and the workflow that publishes a release.
test-chart: $(VENV)/installed-dev $(CHART_TOOLS)/installed
	PATH="$(abspath $(CHART_TOOLS))/bin:$$PATH" $(BIN)/pytest tests/chart
