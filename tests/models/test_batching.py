"""transformers' continuous batching on a sharded model."""

import time

import pytest
import torch

from tests.support.helpers import assert_same_on_all_ranks
from tests.support.models import batch, pair, transformers
from tests.support.ranks import DEVICE
from tp_triton.models.attention import ShardedAttention
from tp_triton.models.roles import role_of

pytestmark = [pytest.mark.fallback, pytest.mark.long]


def prompts():
    return [row[:length] for row, length in zip(batch(rows=4)["input_ids"].tolist(), (7, 2, 5, 7))]


def settings(**options):
    """Too small for all the requests at once, so that the schedule matters."""
    pages = "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
    return dict(
        generation_config=transformers.GenerationConfig(max_new_tokens=5, eos_token_id=-1, **options),
        continuous_batching_config=transformers.ContinuousBatchingConfig(
            **{pages: 8}, num_blocks=6, max_batch_tokens=8
        ),
    )


def one_by_one(dense):
    rows = [torch.tensor([prompt], device=DEVICE) for prompt in prompts()]
    return [dense.generate(row, max_new_tokens=5)[0, -5:].tolist() for row in rows]


def tokens_of(results):
    assert not [result.error for result in results if result.error]
    return [result.generated_tokens for result in results]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("family", ["qwen2", "mistral"])
def test_a_batch_gives_the_dense_tokens(mesh, family):
    """The ranks hold different numbers of heads, and the last has none."""
    ours, dense = (model.eval() for model in pair(mesh, family, options=dict(sequence_parallel=family == "mistral")))
    assert tokens_of(ours.generate_batch(prompts(), **settings()).values()) == one_by_one(dense)
    assert one_by_one(ours) == one_by_one(dense)


def test_a_manager_pages_this_ranks_heads_whenever_the_requests_come(mesh):
    ours, dense = (model.eval() for model in pair(mesh, "llama"))
    manager = ours.init_continuous_batching(**settings())
    manager.warmup()
    paged = manager.batch_processor.cache
    (allocator,) = getattr(paged, "cache_allocators", {"": paged}).values()
    assert allocator.num_key_value_heads == role_of(ours.model.layers[0].self_attn, ShardedAttention).cached
    manager.start()
    names = []
    for prompt in prompts():
        time.sleep(0.1 if mesh.get_local_rank() == 0 else 0)  # the other rank has asked to stop by then
        names.append(manager.add_request(prompt))
    manager.stop()
    manager.destroy()
    results = {result.request_id: result for result in iter(manager.get_result, None)}
    assert tokens_of([results[name] for name in names]) == one_by_one(dense)


def test_ranks_sample_alike_though_one_draws_meanwhile_and_must_make_the_same_call(mesh):
    ours, rank = pair(mesh, "qwen2")[0], mesh.get_local_rank()
    with ours.register_forward_hook(lambda *_: torch.rand(rank, device=DEVICE) is None or None):
        sampled = tokens_of(ours.generate_batch(prompts(), **settings(do_sample=True)).values())
    assert_same_on_all_ranks(torch.tensor(sampled, device=DEVICE), mesh)
    with pytest.raises(ValueError, match="checksum of the prompts in generate_batch"):
        ours.generate_batch([[2, 3 + rank]], **settings())
    with pytest.raises(ValueError, match="do_sample in continuous batching"):
        ours.generate_batch(prompts(), **settings(do_sample=rank == 1))


def test_generate_can_ask_for_the_paged_cache(mesh):
    ours, dense = (model.eval() for model in pair(mesh, "qwen2"))
    ids, options = batch()["input_ids"], settings()
    ours.generation_config.continuous_batching_config = options["continuous_batching_config"]
    paged = ours.generate(ids, cache_implementation="paged", max_new_tokens=3)
    assert torch.equal(paged[0], dense.generate(ids, max_new_tokens=3))
