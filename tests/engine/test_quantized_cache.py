"""Blocks of an fp8 cache are shared between engines that encode them alike, and with no other.

Both fp8 types take one byte whatever their scales, so a block's size does not keep these engines apart.
"""

import pytest

from harness.engine.nursery import BLOCK, MODELS, prompt
from harness.engine.pods import two_pods

pytestmark = pytest.mark.conformance

TEXT = prompt(200, seed=1)
FP8_BLOCK_BYTES = BLOCK * 4 * 2 * 2 * 64  # four layers, each with keys and values for two heads of size 64


def run_beside(sidecar, fleet, engines, model, **options):
    """Return a new pod's answer, and the parts of its fingerprint that differ from those at `sidecar`."""
    own = fleet.sidecar()
    with engines.engine(model, own, enable_prefix_caching=False, **options) as engine:
        engine.wait_attached(sharing=True)
        answer = engine.generate(TEXT)
        ours, theirs = (each.get("/v1/status")["fingerprintParts"] for each in (own, sidecar))
    return answer, {name for name in ours if ours[name] != theirs[name]}


def test_fp8_blocks_hit_on_another_pod_but_not_with_another_cache_type(fleet, engines):
    (here, _), (first, second) = two_pods(fleet, engines, "dense", kv_cache_dtype="fp8_e4m3")

    cold, from_peer = first.generate(TEXT), second.generate(TEXT)
    other, differing = run_beside(here, fleet, engines, "dense", kv_cache_dtype="fp8_e5m2")

    assert here.get("/v1/classes")["blockBytes"] == FP8_BLOCK_BYTES
    assert (cold.cached, from_peer.cached, other.cached) == (0, 192, 0)
    assert from_peer.matches(cold)
    assert not other.matches(cold), "the output must depend on the cache's type"
    assert differing == {"dtype"}


def test_fp8_blocks_with_a_checkpoints_scales_hit_on_another_pod_but_not_with_other_scales(fleet, engines, tmp_path):
    calibrated, recalibrated, writer = tmp_path / "calibrated", tmp_path / "recalibrated", engines.process()
    writer.call("tests.engine.kv_scales:write_checkpoint", MODELS / "dense", calibrated, 0.03)
    writer.call("tests.engine.kv_scales:write_checkpoint", MODELS / "dense", recalibrated, 0.05)
    (here, _), (first, second) = two_pods(fleet, engines, calibrated, kv_cache_dtype="fp8")

    cold, from_peer = first.generate(TEXT), second.generate(TEXT)
    other, differing = run_beside(here, fleet, engines, recalibrated, kv_cache_dtype="fp8")

    assert (cold.cached, from_peer.cached, other.cached) == (0, 192, 0)
    assert from_peer.matches(cold)
    assert not other.matches(cold), "the output must depend on the scales"
    assert differing == {"weights"}
