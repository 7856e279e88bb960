"""What a compiled kernel's machine code shows, and the gates that it has to pass."""

import re
import subprocess
import tempfile
from collections import Counter
from typing import NamedTuple

import triton

from tp_triton.kernels.offline import Launch

_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+ )?([A-Z][^;]*);")


class Code(NamedTuple):
    registers: int
    spill_bytes: int
    shared_bytes: int
    instructions: list[str]

    def opcodes(self) -> Counter[str]:
        return Counter(re.split(r"[ .]", text)[0] for text in self.instructions)

    @property
    def serialised(self) -> bool:
        """Whether ptxas waits for each wgmma to end before it issues the next (its warning C7515)."""
        steps = "".join(
            "m" if text.startswith("HGMMA") else "w"
            for text in self.instructions
            if text.startswith(("HGMMA", "WARPGROUP.DEPBAR.LE gsb0, 0x0"))
        )
        return steps.count("m") > 1 and "mm" not in steps

    def faults(
        self, *, hopper: bool, large_gemm: bool = False, tf32: bool = False, may_spill: bool = False
    ) -> list[str]:
        """On Hopper a `large_gemm` should be wgmma fed by TMA. `tf32` is torch's permission."""
        opcodes, lines = self.opcodes(), self.instructions
        broken = {
            "spills": not may_spill and (self.spill_bytes or opcodes["STL"] or opcodes["LDL"]),
            "serialised wgmma": self.serialised,
            "no wgmma": hopper and large_gemm and not opcodes["HGMMA"],
            "no TMA load": hopper and large_gemm and not opcodes["UTMALDG"],
            "TF32 that torch does not allow": not tf32 and any("TF32" in text for text in lines),
            "a minimum or maximum that drops NaN": any("FMNMX" in text and ".NAN" not in text for text in lines),
        }
        return [fault for fault, found in broken.items() if found]


def disassemble(launch: Launch) -> Code:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(launch.cubin)
        file.flush()
        usage, text = (
            subprocess.run([tool.path, option, file.name], capture_output=True, text=True, check=True).stdout
            for tool, option in ((triton.knobs.nvidia.cuobjdump, "-res-usage"), (triton.knobs.nvidia.nvdisasm, "-c"))
        )
    ((registers, stack),) = re.findall(r"REG:(\d+) STACK:(\d+)", usage)
    instructions = [line.strip() for line in _INSTRUCTION.findall(text) if not line.startswith("NOP")]
    return Code(int(registers), int(stack), launch.metadata.shared, instructions)
