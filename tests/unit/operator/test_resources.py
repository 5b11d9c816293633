from kvpool_operator.resources.metaserver import is_ours, metaserver_deployment, metaserver_service
from tests.unit.operator.builders import IMAGE, pool


def template(**spec):
    return metaserver_deployment(pool(**spec), IMAGE)["spec"]["template"]


def test_the_metaserver_is_not_itself_a_member():
    assert "kvpool.io/pool" not in template()["metadata"]["labels"]


def test_only_its_own_settings_restart_the_metaserver():
    assert template(size="2Gi", salt="x", decodeCheckpoints=2, sidecar={"image": "old", "port": 9000}) == template()
    flags = template(reclaim={"policy": "keeper", "ownerThreshold": 5})["spec"]["containers"][0]["args"]
    assert {"--policy=keeper", "--owner-threshold=5"} <= set(flags)


def test_an_object_of_the_users_is_told_from_one_of_ours_that_has_drifted():
    ours = metaserver_service(pool())["metadata"]
    assert is_ours({"metadata": ours | {"labels": {}}})
    assert is_ours({"metadata": ours | {"ownerReferences": []}})
    assert not is_ours({"metadata": {"name": ours["name"]}})


def test_the_metaserver_takes_the_users_marks_and_placement_and_keeps_its_selector():
    affinity = {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}}
    theirs = {"labels": {"team": "a"}, "annotations": {"note": "b"}, "affinity": affinity, "priorityClassName": "high"}
    deployment, service = (
        metaserver_deployment(pool(metaserver=theirs), IMAGE),
        metaserver_service(pool(metaserver=theirs)),
    )

    pod = deployment["spec"]["template"]
    assert (pod["spec"]["affinity"], pod["spec"]["priorityClassName"]) == (affinity, "high")
    for each in (deployment, service, pod):
        assert each["metadata"]["labels"] == template()["metadata"]["labels"] | {"team": "a"}
        assert each["metadata"]["annotations"] == {"note": "b"}
    assert (
        deployment["spec"]["selector"]["matchLabels"] == service["spec"]["selector"] == template()["metadata"]["labels"]
    )
