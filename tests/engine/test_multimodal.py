"""An image is part of its blocks' keys: the same image hits on another pod, and the same tokens alone do not."""

import numpy as np
import pytest

from harness.engine.nursery import MODELS, engine_options, prompt
from harness.engine.pods import two_pods
from kvpool.protocol.notices import STOOD_DOWN, read_notices

pytestmark = pytest.mark.conformance

IMAGE_TOKEN = 5  # vLLM repeats it for each of the image's 64 patches
TEXT = [*prompt(40, seed=1), IMAGE_TOKEN, *prompt(96, seed=2)]  # so the image is tokens 40 to 104 of 200
IMAGE, OTHER_IMAGE = np.random.default_rng(0).integers(0, 256, (2, 64, 64, 3), np.uint8)


@pytest.fixture(scope="module")
def pair(module_fleet, nursery):
    _, (first, second) = two_pods(module_fleet, nursery, "vision", skip_tokenizer_init=False)  # for the processor
    with first, second:
        yield first, second


def test_a_prompt_hits_on_another_pod_only_as_far_as_its_image_is_the_same(pair):
    first, second = pair
    cold = first.generate(TEXT, image=IMAGE)
    other_cold = first.generate(TEXT, image=OTHER_IMAGE, salt="shares nothing")
    assert (cold.cached, other_cold.cached) == (0, 0)
    assert not other_cold.matches(cold), "the output must depend on the image"

    other = second.generate(TEXT, image=OTHER_IMAGE)
    same = second.generate(TEXT, image=IMAGE)

    assert (other.cached, same.cached) == (32, 192)
    assert other.matches(other_cold)
    assert same.matches(cold)


def test_a_hit_may_end_within_an_image(pair):
    first, second = pair
    cold = first.generate(TEXT, image=IMAGE, salt="cut", transfer={"max_offload_tokens": 64})

    from_peer = second.generate(TEXT, image=IMAGE, salt="cut")

    assert from_peer.cached == 64
    assert from_peer.matches(cold)


@pytest.mark.parametrize(
    ("options", "stands_down"),
    [
        ({"enable_prefix_caching": False}, True),
        ({"enable_prefix_caching": True}, False),
        ({"enable_prefix_caching": False, "language_model_only": True}, False),
    ],
)
def test_an_engine_that_numbers_its_images_stays_out_of_the_pool(engines, tmp_path, options, stands_down):
    """With both of its caches off, vLLM hashes no image, and each engine gives its first image the same name."""
    socket = str(tmp_path / "socket")
    options = engine_options("vision", mm_processor_cache_gb=0, **options)

    connector = engines.process(socket).call("transfer_config", str(MODELS / "vision"), **options)

    assert (connector is None) == stands_down
    assert ("--mm-processor-cache-gb 0" in read_notices(socket).get(STOOD_DOWN, "")) == stands_down
