"""transformers' continuous batching, on a sharded model.

Its manager can already run on several ranks: the first takes the requests, and hands them to the others at the start
of each step, so that all schedule alike. This gives it the group, and closes the ways in which the ranks could part.
"""

import uuid
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from tp_triton import private
from tp_triton.comm.groups import link_named, report_failure
from tp_triton.models.attention import LocalConfig, ShardedAttention
from tp_triton.models.roles import Role, View, overrides, require_methods, role_of
from tp_triton.ops import pairs

_ONE_CALL = "Make the same call on every rank."
_BUILDS = "_get_batch_processor"
_BUILT_BY_CONFIG = "_create_batch_processor"  # in older releases, which take the cache's heads from the config


@dataclass(eq=False)
class BatchesTogether(Role):
    group: str

    @overrides("generate_batch")
    def generate(self, model: Any, dense: Callable[..., Any], /, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """The other ranks would return the first one's results as their own, or wait for more than will come."""
        if (link := link_named(self.group)).health:
            sums = np.array([zlib.crc32(np.array(prompt, np.int64).tobytes()) for prompt in inputs])
            facts = {"the number of prompts": len(inputs), "the checksum of the prompts": zlib.crc32(sums.tobytes())}
            link.require_alike("generate_batch()", facts, _ONE_CALL)
        return dense(inputs, *args, **kwargs)

    @overrides("init_continuous_batching")
    def begin(self, model: Any, dense: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        link = link_named(self.group)
        assert link.group is not None
        name = uuid.uuid4().hex  # of the group that the manager makes for itself
        if link.health:
            name = link.exchange("init_continuous_batching()", name, _ONE_CALL)[0]
        # Only while the manager reads it, or transformers would take the model for one that it has sharded itself.
        vars(model)["_device_mesh"] = DeviceMesh.from_group(link.group, model.device.type) if link.health else None
        try:
            with private.naming_local_groups(name):
                manager = dense(*args, **kwargs)
        finally:
            del vars(model)["_device_mesh"]
        if "tp_group" not in vars(manager):  # or it was kept from an earlier call
            _adopt(manager, self.group)
        return manager


def _adopt(manager: Any, group: str) -> None:
    link, helper = link_named(group), manager.distributed_helper
    kind: Any = type(manager)
    manager.__class__, manager.tp_group = _sharded(kind), group
    helper.dp_rank = helper.tp_root_global_rank // helper.tp_size  # a part of the seed; ranks need not be neighbours
    if not manager.is_tp_driver:
        helper.tp_all_reduce_state = partial(_following, helper.tp_all_reduce_state, manager.background_thread_status)
    if link.health:
        sampling = {name: getattr(manager.generation_config, name) for name in ("do_sample", "num_return_sequences")}
        try:
            link.require_alike("continuous batching", sampling | vars(manager.continuous_batching_config), _ONE_CALL)
        except ValueError:
            manager.destroy()
            raise


def _following(vote: Callable[..., Any], status: Any, payload_size: int, stop_status: int, **others: Any) -> Any:
    """Only the first rank can ask for a gentle stop. Another may get there while the first is still adding requests."""
    return vote(payload_size, status.tp_status if stop_status == status.FLUSH_AND_STOP else stop_status, **others)


@cache
def _sharded(kind: Any) -> Any:
    builds = _BUILT_BY_CONFIG if hasattr(kind, _BUILT_BY_CONFIG) else _BUILDS
    require_methods(kind, [builds, "_handle_critical_error"])

    def build(manager: Any) -> Any:
        model, kept = manager.model, manager.batch_processor
        if builds == _BUILT_BY_CONFIG:
            manager.model = _with_own_heads(model)
        try:
            processor = getattr(kind, builds)(manager)
        finally:
            manager.model = model
        if processor is not kept and link_named(manager.tp_group).health:
            _keep_together(processor, manager.tp_group)
        return processor

    def add_request(manager: Any, input_ids: Any, request_id: str | None = None, *args: Any, **kwargs: Any) -> Any:
        """The other ranks add nothing, but return the name under which they too will get the result."""
        if manager.is_tp_driver:
            return kind.add_request(manager, input_ids, request_id, *args, **kwargs)
        if request_id is None:
            with manager._request_lock:
                request_id = f"req_{manager._request_counter}"
                manager._request_counter += 1
        return request_id

    def fail(manager: Any, error: Exception, processor: Any) -> None:
        report_failure(manager.tp_group, error)  # the others may be waiting in a layer
        kind._handle_critical_error(manager, error, processor)

    return type(kind.__name__, (kind,), {builds: build, "add_request": add_request, "_handle_critical_error": fail})


def _with_own_heads(model: Any) -> Any:
    heads = {role.cached for module in model.modules() if (role := role_of(module, ShardedAttention))}
    if len(heads) > 1 or 0 in heads:
        raise NotImplementedError("this transformers pages only a cache whose layers have the same KV heads: update it")
    text = LocalConfig(model.config.get_text_config(), {"num_key_value_heads": heads.pop()} if heads else {})
    config: Any = LocalConfig(model.config, {})
    vars(config)["get_text_config"] = lambda *_, **__: text
    return View(model, {"config": config, "tp_plan": {}})


def _keep_together(processor: Any, group: str) -> None:
    """The schedule goes by the cache's room, and by the tokens that are chosen."""
    link, paged, runner = link_named(group), processor.cache, processor.model_runner
    blocks = [each.num_blocks for each in getattr(paged, "cache_allocators", {"": paged}).values()]
    facts = {"the blocks of the cache": blocks, "the most tokens in a batch": paged.max_batch_tokens}
    link.require_alike("continuous batching", facts, "Give the cache a page size that is a multiple of 32.")
    sample = runner._sample

    def sample_together(scores: Tensor, chosen: Tensor) -> None:
        """The program's own thread may draw from the generator meanwhile, on some ranks and not on others."""
        sample(scores, chosen)
        chosen.copy_(pairs.from_first_rank(chosen, group))

    if runner.do_sample:
        runner._sample = sample_together
