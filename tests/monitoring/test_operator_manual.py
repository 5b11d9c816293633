from prometheus_client.parser import text_string_to_metric_families

from kvpool_operator.metrics import Metrics, Readings
from tests.monitoring.test_manual import quoted, table


def test_the_manual_lists_the_operators_metrics():
    text = Metrics(lambda: Readings(True, 0, {("serving", "chat"): 1})).text().decode()
    served = {sample.name for family in text_string_to_metric_families(text) for sample in family.samples}

    assert {name for row in table("Metrics of the operator") for name in quoted(row[0])} == served
