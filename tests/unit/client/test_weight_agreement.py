import pytest

from kvpool.engine.stand_down import Unsupported
from kvpool.engine.weights.agreement import PATIENCE_SECONDS, check_same_model


class Store(dict):
    def set(self, key, value):
        self[key] = value.encode()

    def check(self, keys):
        return self.keys() >= set(keys)


def meet(first, second):
    """The second rank names its model while the first one waits."""
    store = Store()

    def start_second(seconds):
        check_same_model(store, second, rank=1, ranks=2, sleep=pytest.fail)

    check_same_model(store, first, rank=0, ranks=2, sleep=start_second)
    return store


def test_a_rank_waits_until_the_others_have_named_the_same_model():
    assert list(meet("a", "a").values()) == [b"a", b"a"]


def test_a_rank_with_other_weights_is_named():
    with pytest.raises(Unsupported, match=r"rank 0 .* has other weights"):
        meet("a", "b")


def test_a_rank_that_never_names_its_model_is_given_up():
    slept = []

    with pytest.raises(Unsupported, match=r"rank 1 .* has not named its model"):
        check_same_model(Store(), "a", rank=0, ranks=2, sleep=slept.append)

    assert sum(slept) == PATIENCE_SECONDS
