import pytest

from tests.monitoring.chart import monitoring_objects

EVERYTHING = ("podMonitor=true", "dashboard=true", "alerts=true")


def test_nothing_is_made_unless_asked_for():
    assert monitoring_objects() == []


@pytest.mark.parametrize(
    ("switch", "kinds"),
    [("podMonitor", ["PodMonitor"] * 3), ("dashboard", ["ConfigMap"]), ("alerts", ["PrometheusRule"])],
)
def test_each_switch_makes_its_own_objects(switch, kinds):
    made = monitoring_objects(f"{switch}=true")

    assert [each["kind"] for each in made] == kinds
    assert {each["metadata"]["namespace"] for each in made} == {"kvpool-system"}


def test_the_users_labels_are_on_every_object_and_win():
    made = monitoring_objects(*EVERYTHING, "labels.release=metrics", r"labels.app\.kubernetes\.io/instance=theirs")
    labels = [each["metadata"]["labels"] for each in made]

    assert [(each["release"], each["app.kubernetes.io/instance"]) for each in labels] == [("metrics", "theirs")] * 5


def test_the_dashboard_alone_has_the_label_that_grafana_looks_for():
    marks = {
        each["kind"]: each["metadata"]["labels"].get("grafana_dashboard") for each in monitoring_objects(*EVERYTHING)
    }

    assert marks == {"ConfigMap": "1", "PodMonitor": None, "PrometheusRule": None}
