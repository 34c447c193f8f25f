"""The native scan and its Python twin find the same things."""

import collections
import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchshare._channels import scan

Pair = collections.namedtuple("Pair", "left right")
BOTH = pytest.mark.parametrize("search", [scan.scan, scan.scan_in_python], ids=["in use", "python"])


@dataclasses.dataclass
class Plain:
    content: object


class OwnWay(list):
    def __reduce__(self):
        return list, ()


class Touchy(list):
    def __iter__(self):
        raise AssertionError("the scan ran user code")

    __getitem__ = __len__ = __iter__


# Each is a message, the tensors in its lists, tuples and dicts, and those behind attributes.
leaves = st.one_of(
    st.sampled_from([None, 1, "text", 2j, len, Plain]).map(lambda atom: (atom, [], [])),
    st.builds(torch.zeros, st.just(1)).map(lambda tensor: (tensor, [tensor], [])),
)


def combine(kind, parts):
    items, direct, indirect = (
        [p[0] for p in parts],
        [t for p in parts for t in p[1]],
        [t for p in parts for t in p[2]],
    )
    if kind is OwnWay:
        return OwnWay(items), [], []
    if kind is Plain:
        return Plain(items), [], direct + indirect
    if kind is Pair:
        return Pair(items, None), direct, indirect
    return kind(enumerate(items) if issubclass(kind, dict) else items), direct, indirect


kinds = st.sampled_from([list, tuple, dict, collections.OrderedDict, Pair, Plain, OwnWay])
messages = st.recursive(leaves, lambda inner: st.builds(combine, kinds, st.lists(inner, max_size=4)))


@BOTH
@given(messages)
def test_finds_what_pickling_will_meet(search, example):
    message, *expected = example
    found = search(message, scan.actions, scan.BUDGET)
    assert [sorted(map(id, group)) for group in found] == [sorted(map(id, group)) for group in expected]


@BOTH
def test_is_bounded_and_runs_no_user_code(search):
    tensor = torch.zeros(1)
    assert search([*range(100), tensor], scan.actions, 50)[0] in ([], ())
    assert search(Touchy([*range(100), tensor]), scan.actions, 500)[0][0] is tensor
