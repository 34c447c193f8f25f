"""The arithmetic of a round, with a worker's update placed in the middle of it."""

import pytest
import torch

from torchshare._training.hosts import Replica, replicas_of


class IdleOtherHost:
    count = 2

    def __init__(self, meanwhile):
        self.meanwhile = meanwhile

    def gather(self, tensor):
        if tensor.is_floating_point():
            self.meanwhile()
        return torch.stack([tensor, torch.zeros_like(tensor)])

    def sum(self, tensor):
        self.meanwhile()
        return tensor


def one_round(replica, exchange):
    rows = replica.changed_rows()
    replica.average(rows, [len(rows), 0], exchange, 2)


@pytest.mark.parametrize("changed", [1, 10], ids=["rows", "whole"])
def test_an_update_made_during_a_round_is_kept_for_the_next(changed):
    weights = torch.zeros(10, 2)
    replica = Replica(weights)
    weights[:changed] += 4
    one_round(replica, IdleOtherHost(lambda: weights[0].add_(100)))
    assert weights[0].tolist() == [102, 102] and replica.changed_rows().tolist() == [0]


@pytest.mark.parametrize("changed", [100, 1000], ids=["rows", "whole"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rounding_does_not_make_a_row_look_touched(changed, dtype):
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(1000, 8, generator=generator).to(dtype)
    replica = Replica(weights)
    weights[:changed] += torch.randn(changed, 8, generator=generator)
    one_round(replica, IdleOtherHost(lambda: None))
    assert replica.changed_rows().tolist() == []


def test_a_nan_that_stays_one_is_no_change():
    weights = torch.tensor([[torch.nan], [1], [2]])
    replica = Replica(weights)
    weights[2] += 1
    assert replica.changed_rows().tolist() == [2]


@pytest.mark.parametrize("alias", [torch.t, lambda w: w[1:], lambda w: w[0].expand(3, 2), lambda w: w[:, 1]])
def test_memory_with_two_names_is_averaged_once(alias):
    weights = torch.zeros(4, 2)
    replicas = replicas_of([weights, alias(weights)])
    weights += 4
    changed = [replica.changed_rows() for replica in replicas]
    for replica, rows in zip(replicas, changed, strict=True):
        replica.average(rows, [len(rows), 0], IdleOtherHost(lambda: None), 2)
    assert len(replicas) == 1 and weights.eq(2).all()
