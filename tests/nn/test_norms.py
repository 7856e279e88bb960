"""`tp.LayerNorm` and `tp.RMSNorm` are PyTorch's, on a slice too. Any other module with parameters is refused there."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tp_triton as tp
from tests.support.helpers import DEVICE, mlp_pair, randn

KINDS = {"layer": (nn.LayerNorm, tp.LayerNorm), "rms": (nn.RMSNorm, tp.RMSNorm)}


def norm_pair(kind, mesh, **options):
    theirs, ours = KINDS[kind]
    dense = theirs(16, device=DEVICE)
    dense.load_state_dict({name: randn(16) for name in dense.state_dict()})
    return ours.from_dense(dense, mesh, **options), dense


def assert_gradients(ours, dense):
    for name, parameter in dense.named_parameters():
        torch.testing.assert_close(ours.get_parameter(name).grad.full_tensor(), parameter.grad, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_norm_is_pytorchs(kind):
    theirs, ours = (build(16, device=DEVICE) for build in KINDS[kind])
    x = 1e-3 * randn(3, 16)  # small enough for eps to count
    assert isinstance(ours, type(theirs)) and list(ours.state_dict()) == list(theirs.state_dict())
    torch.testing.assert_close(ours(x), theirs(x))
    with pytest.raises(ValueError, match="eps must be"):
        KINDS[kind][1](16, -1.0)
    with pytest.raises(ValueError, match="a weight over one dimension"):
        KINDS[kind][1].from_dense(KINDS[kind][0]((2, 8)))


@pytest.mark.parametrize("kind", KINDS)
def test_on_a_slice_it_gets_the_gradient_of_all_the_tokens(mesh, kind):
    (ours, dense), x, dy = norm_pair(kind, mesh, sequence_parallel=True), randn(2, 4, 16), randn(2, 4, 16)
    y, expected = tp.gather_sequence(ours(tp.split_sequence(x, mesh)), mesh), dense(x)
    torch.testing.assert_close(y, expected)
    y.backward(dy), expected.backward(dy)
    assert_gradients(ours, dense)


@pytest.mark.fallback
@pytest.mark.ranks(4)
def test_under_fsdp2(mesh):
    grid = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("dp", "tp"))
    (ours, dense), x = norm_pair("layer", grid["tp"], sequence_parallel=True), randn(2, 4, 16)
    fully_shard(ours, mesh=grid["dp"])
    own = tp.split_sequence(x[grid["dp"].get_local_rank()], grid["tp"])
    tp.gather_sequence(ours(own), grid["tp"]).square().mean().backward()
    dense(x).square().mean().backward()
    assert_gradients(ours, dense)


@pytest.mark.fallback
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("place", ["before", "after"])
def test_another_module_on_a_slice_is_refused(mesh, place, compiled):
    torch.compiler.reset()
    mlp, x = mlp_pair(mesh, sequence_parallel=True)[0], randn(2, 4, 16)
    norms = {name: nn.LayerNorm(16, device=DEVICE).requires_grad_(False) for name in ("whole", "before", "after")}
    norms["whole"].requires_grad_()

    def model(x):
        own = norms["before"](tp.split_sequence(norms["whole"](x), mesh))
        return tp.gather_sequence(norms["after"](own + mlp(own)), mesh)

    model = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    model(x).sum().backward()
    norms[place].requires_grad_()
    with pytest.raises(Exception, match=r"parameter of shape \[16\].*tp.LayerNorm"):
        model(x)


def test_a_module_on_a_slice_is_seen_through_graphs_that_were_compiled_apart(mesh):
    torch.compiler.reset()
    mlp, x = mlp_pair(mesh, sequence_parallel=True)[0], randn(2, 4, 16)
    whole, sliced = nn.LayerNorm(16, device=DEVICE), nn.LayerNorm(16, device=DEVICE)
    start, layer, norm = (
        torch.compile(part, backend="aot_eager", fullgraph=True)
        for part in (lambda x: tp.split_sequence(whole(x), mesh), mlp, sliced)
    )
    tp.gather_sequence(layer(start(x)), mesh).sum().backward()
    for first, second in ((layer, norm), (sliced, layer)):
        with pytest.raises(ValueError, match=r"parameter of shape \[16\].*tp.LayerNorm"):
            tp.gather_sequence(second(first(start(x))), mesh)
