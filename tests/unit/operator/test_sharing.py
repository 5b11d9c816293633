import msgspec
import pytest
from msgspec.structs import replace

from kvpool_operator.injection.inject import injected
from kvpool_operator.kube.models import Pod
from kvpool_operator.status.conditions import Condition, Reason
from kvpool_operator.status.diagnosis import OOM_SHOWN_SECONDS, UNPROBED_START_SECONDS
from kvpool_operator.status.events import events_for
from kvpool_operator.status.sharing import SharingMonitor
from tests.unit.operator.builders import (
    IMAGE,
    NOW,
    engine,
    lasting,
    limit_range,
    manifest,
    member,
    moment,
    pod,
    pool,
    unscheduled,
)


def of_revision(name, revision, **fields):
    owner = {"kind": "ReplicaSet", "name": f"chat-{revision}"}
    return pod(name, labels={"pod-template-hash": revision}, ownerReferences=[owner], **fields)


NO_IMAGE = {"initContainerStatuses": [{"name": "kvpool-install", "state": {"waiting": {"reason": "ImagePullBackOff"}}}]}
NO_ROOM = manifest(annotations={"no-room": "It is full."})
PARTS = {"dtype": "bf16", "hashing": "sha256"}


@pytest.mark.parametrize(
    ("odd", "its_member", "reason", "words"),
    [
        (pod("odd", sidecar=False), None, "SidecarNotInjected", "rollout restart"),
        (pod("odd", sidecar=False, base=manifest(annotations={"role": "x"})), None, "SidecarNotInjected", "'x'"),
        (pod("odd", sidecar=False, base=NO_ROOM), None, "SidecarNotInjected", "It is full. Then restart"),
        (pod("odd", status=unscheduled("hugepages-2Mi")), None, "InsufficientHugepages", "lower spec.size"),
        (pod("odd", status=unscheduled("memory")), None, "InsufficientMemory", "lower spec.size"),
        (pod("odd", status=NO_IMAGE), None, "SidecarNotStarting", "imagePullSecrets"),
        (pod("odd", pool(salt="old", size="2Gi")), {}, "RestartNeeded", "change of size, salt."),
        (pod("odd"), None, "SidecarNotJoined", "7471 to chat-metaserver"),
        (pod("odd"), {"engines": 0}, "EngineNotAttached", "PYTHONPATH"),
        (pod("odd"), {"engines": 0, "notices": {"memory": "Raise it."}}, "SidecarOutOfMemory", "Raise it."),
        (pod("odd"), {"engines": 0, "notices": {"stoodDown": "Too old."}}, "PluginStoodDown", "Too old."),
        (pod("odd"), {"notices": {"engineRefused": "Other size."}}, "EngineRefused", "Other size."),
        (pod("odd"), {"notices": {"transport": "No device."}}, "TransportUnavailable", "No device."),
        (pod("odd"), {"fingerprintParts": PARTS | {"hashing": "xx"}}, "HashSettingsDiffer", "'xx', not 'sha256'"),
        (
            pod("odd", age=9999),
            {"fingerprint": "g", "fingerprintParts": PARTS | {"dtype": "fp8"}},
            "FingerprintsDiffer",
            "dtype is 'fp8', not 'bf16' as on a",
        ),
    ],
)
def test_a_fault_names_its_pod_its_cause_and_its_cure(odd, its_member, reason, words):
    members = [member("a", fingerprintParts=PARTS), member("b", fingerprintParts=PARTS)]
    members += [] if its_member is None else [member("odd", **its_member)]

    condition, warnings, _ = lasting([pod("a"), pod("b"), odd], members)

    assert (condition.status, condition.reason) == ("False", reason)
    assert condition.message.startswith("Pod odd: ")
    assert words in condition.message
    assert warnings == {reason: condition.message}


def of_release(name, release, fingerprint):
    return member(name, fingerprint=fingerprint, fingerprintParts={"versions": f"vLLM 0.35.0, format {release}"})


def test_engines_of_an_earlier_release_are_an_upgrade_and_no_fault():
    members = [of_release("a", 1, "old"), of_release("b", 1, "old"), of_release("new", 2, "new")]

    condition, warnings, _ = lasting([pod("a"), pod("b"), pod("new")], members)

    assert (condition.status, condition.reason, warnings) == ("Unknown", "UpgradeInProgress", {})
    assert condition.message.startswith("Pods a, b: started with an earlier kvpool")
    assert lasting([pod("a"), pod("b")], members[:2]).condition.status == "True"


def test_new_engines_that_differ_during_an_upgrade_are_a_fault():
    members = [of_release("a", 1, "old"), of_release("b", 2, "new"), of_release("odd", 2, "other")]

    condition, _, _ = lasting([pod("a"), pod("b"), pod("odd")], members)

    assert condition.reason == "FingerprintsDiffer"
    assert condition.message.startswith("Pod odd: fingerprint is 'other', not 'new' as on b")


def on_vllm(name, version, dtype="bf16"):
    parts = {"versions": f"vLLM {version}, format 2", "dtype": dtype}
    return member(name, fingerprint=version + dtype, fingerprintParts=parts)


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [("0.31.0", "0.36.0", "upgraded"), ("0.35.9", "0.35.10", "upgraded"), ("0.36.0", "0.31.0", "rolled back")],
)
@pytest.mark.parametrize("new_revision", ["r1", "r2"], ids=["one template", "a rollout"])
def test_two_releases_of_vllm_are_an_upgrade_and_no_fault(old, new, change, new_revision):
    pods = [of_revision("a", "r1"), of_revision("b", "r1", age=5), of_revision("new", new_revision, age=60)]

    sharing = lasting(pods, [on_vllm("a", old), on_vllm("b", old), on_vllm("new", new, dtype="its default")])

    assert sharing.condition[:2] == ("Unknown", "UpgradeInProgress")
    assert sharing.condition.message.startswith(f"vLLM is being {change} from {old} to {new}.")
    assert sharing.condition.message.endswith("Pods a, b: yet to be replaced.")
    starting = Condition("False", Reason.METASERVER_STARTING, "")
    assert events_for(starting, sharing) == {("Normal", "UpgradeInProgress", sharing.upgrade)}


@pytest.mark.parametrize("version", ["0.31.0", "0.36.0"])
def test_engines_of_one_release_that_differ_during_an_upgrade_of_vllm_are_a_fault(version):
    members = [on_vllm("a", "0.31.0"), on_vllm("b", "0.36.0"), on_vllm("odd", version, dtype="fp8")]

    sharing = lasting([pod("a"), pod("b"), pod("odd")], members)

    assert sharing.condition.reason == "FingerprintsDiffer"
    assert sharing.condition.message.startswith("Pod odd: dtype is 'fp8', not 'bf16' as on")
    assert "upgraded from 0.31.0 to 0.36.0" in sharing.upgrade


@pytest.mark.parametrize("odd", [on_vllm("odd", "0.36.0+cpu"), member("odd")], ids=["another build", "another client"])
def test_only_another_release_of_vllm_is_an_upgrade(odd):
    sharing = lasting([pod("a"), pod("odd")], [on_vllm("a", "0.36.0"), odd])

    assert (sharing.condition.reason, sharing.upgrade) == ("FingerprintsDiffer", None)


def test_a_pod_with_one_rank_that_stands_down_is_not_called_off_and_is_still_compared():
    notices = {"stoodDown": "Data parallel rank 3: Restart it."}
    alike, other = member("b", notices=notices), member("b", notices=notices, fingerprint="g")

    assert lasting([pod("a"), pod("b")], [member("a"), alike]).warnings == {
        "PluginStoodDown": "Pod b: some engines use the pool, but not all. Data parallel rank 3: Restart it."
    }
    assert lasting([pod("a"), pod("b")], [member("a"), other]).condition.reason == "FingerprintsDiffer"


def test_an_earlier_sidecar_that_counts_its_retired_engine_is_not_called_partly_off():
    retired = member("b", notices={"stoodDown": "Restart it."}, fingerprint="g")

    assert lasting([pod("a"), pod("b")], [member("a"), retired]).warnings == {"PluginStoodDown": "Pod b: Restart it."}


def test_an_unreachable_peer_counts_only_while_it_is_a_member():
    members = [member("a", unreachablePeers=["b", "gone"]), member("b")]
    assert lasting([pod("a"), pod("b")], members).condition.message.startswith("Pod b: a cannot fetch from there.")
    assert lasting([pod("a")], members[:1]).condition.status == "True"


def test_a_sidecar_that_is_out_of_sight_for_a_moment_is_no_fault():
    sharing, pods = SharingMonitor(), [pod("a")]
    for seconds, members in [(0, []), (10, []), (12, [member("a")]), (14, []), (24, [])]:
        assert sharing.evaluate(pool(), pods, members, NOW + seconds).condition.status != "False"
    assert sharing.evaluate(pool(), pods, [], NOW + 30).condition.status == "False"


@pytest.mark.parametrize("loading", [pod("a", ready=False), pod("a", base=manifest(), age=UNPROBED_START_SECONDS - 1)])
def test_an_engine_that_may_still_be_loading_is_no_fault(loading):
    assert lasting([loading], [member("a", engines=0)]).condition[:2] == ("Unknown", "PodsStarting")


def test_an_unprobed_engine_is_not_waited_for_for_ever():
    assert lasting([pod("a", base=manifest())], [member("a", engines=0)]).condition.reason == "EngineNotAttached"


def test_the_old_pods_of_a_rollout_are_no_fault_but_its_new_ones_can_be():
    old = [of_revision(name, "r1", of=pool(salt="old")) for name in ("a", "b")]
    members = [member("a"), member("b"), member("new", fingerprint="g")]

    condition, warnings, _ = lasting([*old, of_revision("new", "r2", age=60)], members)
    assert (condition.status, condition.reason, warnings) == ("Unknown", "RolloutInProgress", {})

    stuck = of_revision("new", "r2", age=60, status=unscheduled("hugepages-2Mi"))
    assert lasting([*old, stuck], members[:2]).condition.reason == "InsufficientHugepages"


def test_a_stuck_rollout_is_still_reported_after_its_old_template_has_made_another_pod():
    stuck = of_revision("new", "r2", age=600, status=unscheduled("hugepages-2Mi"))
    pods = [of_revision("a", "r1"), stuck, of_revision("b", "r1", age=60)]
    assert lasting(pods, [member("a"), member("b")]).condition.reason == "InsufficientHugepages"


def test_the_pool_is_not_blamed_where_gpus_are_scarcer_than_its_memory():
    pending = pod("a", status=unscheduled("nvidia.com/gpu, 2 Insufficient hugepages-2Mi, 2 Insufficient memory"))
    condition = lasting([pending], []).condition
    assert (condition.status, condition.reason) == ("Unknown", "PodsStarting")
    assert "3 Insufficient nvidia.com/gpu" in condition.message


def test_a_pod_that_waits_for_the_hugepages_of_one_that_is_ending_is_no_fault():
    pods = [pod("old", deletionTimestamp=moment(1)), pod("new", status=unscheduled("hugepages-2Mi"))]
    assert lasting(pods, []).condition.reason == "PodsStarting"


def test_pods_that_have_ended_do_not_count():
    assert lasting([pod("job", sidecar=False, status={"phase": "Succeeded"})], []).condition.reason == "NoPods"


def test_changes_that_apply_live_or_that_an_annotation_overrides_need_no_restart():
    sized = pod("a", base=manifest(annotations={"size": "2Gi"}))
    changed = pool(size="4Gi", reclaim={"policy": "keeper"}, metaserver={"nodeSelector": {"a": "b"}})
    assert lasting([sized], [member("a")], changed).condition.status == "True"
    assert lasting([pod("a")], [member("a")], pool(size="1024Mi")).condition.status == "True"


def test_without_a_metaserver_only_what_the_pods_show_is_a_fault():
    assert lasting([pod("a")], None).condition[:2] == ("Unknown", "MetaserverNotReady")
    assert lasting([pod("a", sidecar=False)], None).condition.reason == "SidecarNotInjected"


def test_checkpoints_that_are_off_give_a_warning_though_the_pod_shares():
    condition, warnings, _ = lasting([pod("a")], [member("a", notices={"checkpointsOff": "No prefix cache."})])
    assert (condition.status, warnings) == ("True", {"CheckpointsOff": "Pod a: No prefix cache."})


@pytest.mark.parametrize(("distinct", "words"), [(False, 900), (True, 200)])
def test_the_condition_stays_small_and_the_same_at_500_faulty_members(distinct, words):
    template = pod("engine")
    pods = [replace(template, metadata=replace(template.metadata, name=f"engine-{number:03}")) for number in range(500)]
    members = [
        member(each.metadata.name, notices={"stoodDown": f"{each.metadata.name * distinct} {'why ' * words}"})
        for each in pods
    ]
    sharing = lasting(pods, members)
    assert len(sharing.condition.message) < 3000
    assert ("496 more causes" if distinct else "engine-002 and 497 more") in sharing.condition.message
    assert lasting(pods[::-1], members[::-1]) == sharing


@pytest.mark.parametrize(("before", "after"), [({}, {"handOverSeconds": 0}), ({"handOverSeconds": 9}, {})])
def test_setting_or_removing_the_hand_overs_limit_needs_a_restart(before, after):
    condition = lasting([pod("a", pool(**before))], [member("a")], pool(**after)).condition

    assert condition.reason == "RestartNeeded"
    assert "a change of handOverSeconds." in condition.message


def test_a_pod_from_before_hand_overs_needs_a_restart_only_once_the_limit_is_set():
    checksums = pod("a").metadata.annotations["kvpool.io/injected"].split(",")
    released = ",".join(each for each in checksums if not each.startswith("handOverSeconds="))
    pods = [pod("a", annotations={"kvpool.io/injected": released})]

    assert lasting(pods, [member("a")]).condition.reason == "AllPodsSharing"
    assert lasting(pods, [member("a")], pool(handOverSeconds=20)).condition.reason == "RestartNeeded"


@pytest.mark.parametrize("metadata", [{"deletionTimestamp": moment(20)}, {}], ids=["deleted", "ended by its kubelet"])
def test_a_member_that_is_leaving_is_no_fault(metadata):
    members = [member("a", unreachablePeers=["old"]), member("old", engines=0, handOver={"lost": 5})]

    condition, warnings, _ = lasting([pod("a"), pod("old", **metadata)], members)

    assert (condition.reason, warnings) == ("AllPodsSharing", {})


@pytest.mark.parametrize("new", [pod("new", ready=False), pod("new", base=manifest(), age=60)], ids=["probed", "not"])
def test_a_pod_that_has_taken_blocks_before_its_engine_attaches_is_only_starting(new):
    taker = member("new", engines=0, fingerprint="", capacityBlocks=9, classes={"retained": {"blocks": 5}})

    condition, warnings, _ = lasting([pod("a"), new], [member("a", fingerprintParts=PARTS), taker])

    assert (condition.reason, warnings) == ("PodsStarting", {})


@pytest.mark.parametrize(
    ("why", "state", "age", "reason"),
    [
        ({"reason": "OOMKilled"}, {"waiting": {"reason": "CrashLoopBackOff"}}, 9999, "SidecarOutOfMemory"),
        ({"reason": "OOMKilled"}, {"running": {}}, OOM_SHOWN_SECONDS - 1, "SidecarOutOfMemory"),
        ({"reason": "OOMKilled"}, {"running": {}}, OOM_SHOWN_SECONDS, "AllPodsSharing"),
        ({"reason": "Error", "exitCode": 137}, {"running": {}}, 1, "SidecarOutOfMemory"),
        ({"reason": "Error", "exitCode": 1}, {"waiting": {"reason": "CrashLoopBackOff"}}, 1, "SidecarNotStarting"),
    ],
)
def test_a_sidecar_that_was_killed_for_memory_is_told_from_one_that_crashes(why, state, age, reason):
    last = {"terminated": why | {"finishedAt": moment(age)}}
    status = {"phase": "Running", "initContainerStatuses": [{"name": "kvpool", "state": state, "lastState": last}]}

    assert lasting([pod("a", status=status)], [member("a")]).condition.reason == reason


def test_a_pool_with_no_pods_does_not_assume_that_the_label_is_missing():
    assert "scaled to zero" in lasting([], []).condition.message


def test_a_running_pod_needs_no_restart_for_what_only_a_new_one_would_be_refused():
    stored = pool(sidecar={"resources": {"limits": {"memory": "2Gi"}}})
    stamped = pod("a", stored).metadata.annotations | {"kvpool.io/Size": "1Gi"}

    assert lasting([pod("a", stored, annotations=stamped)], [member("a")], stored).condition.status == "True"


@pytest.mark.parametrize(
    ("default", "theirs", "its_engine", "reason"),
    [
        ("200m", {}, {}, "SidecarThrottled"),
        ("2", {}, {}, "AllPodsSharing"),
        ("200m", {"limits": {"cpu": "300m"}}, {}, "AllPodsSharing"),
        ("200m", {"requests": {"cpu": "300m"}}, {"limits": {"cpu": 1, "memory": "1Gi"}}, "AllPodsSharing"),
    ],
)
def test_a_low_cpu_limit_is_told_of_if_the_namespace_imposed_it(default, theirs, its_engine, reason):
    of = pool(sidecar={"resources": theirs})
    made = injected(manifest(engine(resources=its_engine)), of, IMAGE, rules=limit_range(default={"cpu": default}))
    made["metadata"]["name"] = "a"

    assert lasting([msgspec.convert(made, Pod)], [member("a")], of).condition[:2] == ("True", reason)


def test_a_sidecar_that_says_it_is_throttled_shares_and_gets_one_event_which_is_a_warning():
    sharing = lasting([pod("a")], [member("a", notices={"throttled": "Raise it.", "rdmaUnused": "No mlx5."})])

    assert sharing.condition == ("True", "SidecarThrottled", "Pod a: Raise it.")
    assert events_for(Condition("False", Reason.METASERVER_STARTING, ""), sharing) == {
        ("Warning", "SidecarThrottled", "Pod a: Raise it."),
        ("Warning", "RdmaUnused", "Pod a: No mlx5."),
    }
