"""A tensor that is read late gives the values of one that was read at once."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

from tests.support.helpers import assert_equal
from tp_triton.models.io.deferred import deferred, is_stored, values_of
from tp_triton.models.io.files import read_tensors


def both():
    values = torch.randn(4, 6)
    read = mock.Mock(return_value=values)
    return deferred(values.shape, values.dtype, read), values.clone(), read


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x[...].bfloat16().float(),
        lambda x: x.T.half().contiguous().view(-1),
        lambda x: torch.cat([torch.stack([x.half(), x.bfloat16().half()]), x.half()[None]]),
        lambda x: x.view(2, 2, 6).transpose(0, 1).reshape(4, 6).chunk(2, 1)[1].contiguous(),
        lambda x: copy.deepcopy(nn.Parameter(x.unbind()[2])).detach(),
        lambda x: x.half().copy_(x.bfloat16()[:1].expand(4, 6)),
    ],
)
def test_a_conversion_reads_nothing_until_its_values_are_needed(convert):
    late, early, read = both()
    converted = convert(late)
    assert is_stored(converted) and not read.called
    assert_equal(values_of(converted), convert(early))


def test_a_write_reaches_the_views_and_neither_the_copies_nor_the_file():
    late, early, read = both()
    results = []
    for tensor in (late, early):
        weight, before, row = nn.Parameter(tensor), tensor.clone(), tensor[1]
        weight.data[1:3].mul_(2)
        results.append([values_of(each).detach().clone() for each in (weight, before, row)])
        weight.data = torch.ones(2)
        assert weight.shape == (2,) and weight.sum() == 2
    assert_equal(*results)
    assert_equal(read.return_value, results[1][1])
    assert not is_stored(late)


def test_a_file_that_is_replaced_while_loading_is_not_mixed_with_the_old_one(tmp_path):
    save_file = pytest.importorskip("safetensors.torch").save_file
    save_file({"weight": torch.ones(2)}, file := tmp_path / "model.safetensors")
    tensors = read_tensors([file])
    save_file({"weight": torch.zeros(3)}, file)
    with pytest.raises(OSError, match="replaced"):
        values_of(tensors["weight"])
