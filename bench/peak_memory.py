"""A rank's peak memory in each step of a fine-tuning script that changes or writes weights, and the model's size.

On CPUs it is the process's resident memory, with the pages of files that it has mapped. On GPUs there is the device's
too. Both count from before the model was loaded.
"""

import argparse
import ctypes
import gc
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import tp_triton as tp
from bench.common import results
from bench.common.results import Row
from tp_triton.cli import ranks


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def _reset_peaks(on_gpu: bool) -> None:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Linux then sets the peak to what is resident now
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()


def _write_llama(folder: Path, mesh: DeviceMesh, hidden: int, layers: int) -> None:
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = dict(hidden_size=hidden, intermediate_size=hidden * 7 // 2, vocab_size=8 * hidden, num_hidden_layers=layers)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(num_attention_heads=8, **sizes), dtype=torch.bfloat16)
    tp.parallelize(model, mesh).to_empty(device=mesh.device_type).init_weights()
    model.save_pretrained(folder)


def _script(folder: Path, mesh: DeviceMesh) -> tuple[list[Row], int]:
    from peft import LoraConfig, PeftModel, get_peft_model

    on_gpu, rows = mesh.device_type == "cuda", list[Row]()
    _reset_peaks(on_gpu)
    host, device = _resident("VmRSS"), torch.cuda.memory_allocated() if on_gpu else 0

    def step(name: str, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        _reset_peaks(on_gpu)
        result = call(*args, **kwargs)
        peaks = [_resident("VmHWM") - host, torch.cuda.max_memory_allocated() - device if on_gpu else 0]
        dist.all_reduce(most := torch.tensor(peaks, device=mesh.device_type), dist.ReduceOp.MAX, mesh.get_group())
        rows.append({"suite": "peak-memory", "case": name} | dict(zip(("host_bytes", "device_bytes"), most.tolist())))
        return result

    model = step("from_pretrained", tp.from_pretrained, folder / "start", mesh)
    dense = tp.sharding_report(model).dense_nbytes
    step("resize_token_embeddings", model.resize_token_embeddings, model.config.vocab_size + 16)
    model = step("get_peft_model", get_peft_model, model, LoraConfig(r=16, target_modules="all-linear"))
    step("the adapter's save_pretrained", model.save_pretrained, folder / "adapter")
    model = step("PeftModel.from_pretrained", PeftModel.from_pretrained, model.unload(), folder / "adapter")
    model = step("merge_and_unload", model.merge_and_unload)
    step("save_pretrained", model.save_pretrained, folder / "merged")
    return rows, dense


def measure(hidden: int, layers: int, mesh: DeviceMesh) -> list[Row]:
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own], group=mesh.get_group(), group_src=0)
        for size in (64, hidden):  # the first is for what the libraries import and set up
            _write_llama(Path(folder[0], "start"), mesh, size, layers)
            rows, dense = _script(Path(folder[0]), mesh)
        dist.barrier(mesh.get_group())
    return [row | {"dense_bytes": dense, "ranks": mesh.size()} for row in rows]


def table(rows: list[Row]) -> str:
    places = [place for place in ("host", "device") if any(row[f"{place}_bytes"] for row in rows)]

    def cell(row: Row, place: str) -> str:
        return f"{row[f'{place}_bytes'] / 1e6:.0f} MB, {row[f'{place}_bytes'] / row['dense_bytes']:.0%}"

    header = [
        f"peak on the {place}, and of the dense model's {rows[0]['dense_bytes'] / 1e6:.0f} MB" for place in places
    ]
    lines = [(row["case"], *(cell(row, place) for place in places)) for row in rows]
    return results.table((f"step, on {rows[0]['ranks']} ranks", *header), lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.peak_memory", description=__doc__)
    parser.add_argument("--ranks", type=int, default=ranks.launched_ranks() or 4)
    parser.add_argument("--hidden", type=int, default=1024, help="of a Llama in bf16 with random weights")
    parser.add_argument("--layers", type=int, default=16)
    arguments = parser.parse_args()
    if rows := ranks.run(partial(measure, arguments.hidden, arguments.layers), arguments.ranks):
        print(f"Measured on {'GPUs' if rows[0]['device_bytes'] else 'CPUs'}", table(rows), sep="\n\n")


if __name__ == "__main__":
    main()
