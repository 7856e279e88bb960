"""What a compiled kernel's machine code shows, and the gates that it has to pass."""

import re
import subprocess
import tempfile
from collections import Counter
from typing import NamedTuple

import triton

from tp_triton.kernels.offline import Launch

_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+ )?([A-Z][^;]*);")

# The instructions that bear on the peer kernel's ordering, each as a letter.
_LETTERS = {
    "B": r"BAR\.SYNC",
    "F": r"MEMBAR\.SC\.SYS",  # `fence.proxy.alias`
    "R": r"MEMBAR\.ALL\.SYS",  # a release, with the exchange after it
    "X": r"ATOMG\.E\.EXCH\.64\.STRONG\.SYS",
    "A": r"ATOMG\.E\.ADD\.64\.STRONG\.SYS",
    "I": r"CCTL\.IVALL",  # an acquire, with the poll before it
    "m": r"LDGMC\.E\.(F32ADD\.B?F16x8|ADD\.F32x4)\.RN\.STRONG\.SYS",  # `multimem.ld_reduce`: 16 bytes, summed in fp32
    "w": r"STG\.E\.128\.STRONG\.SYS",  # `multimem.st`
    "v": r"(LDG|STG)\.E\.128 ",
    "n": r"LDG|STG",  # narrower than 16 bytes
}
_SUMS_SHARED_BYTES = 16 * 128 * 4  # an fp32 row of a tile for each warp
_PEER_REGISTERS = 64  # an SM has that many for each of a block's 1024 threads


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

    def gathering_faults(self, hopper: bool, wide: bool) -> list[str]:
        """Of a grouped GEMM. TMA cannot gather rows, so its operands should come by asynchronous copies of 16 bytes.

        A tile is `wide` from 64 rows up. In a shorter one, a thread has under 16 bytes to store.
        """
        kinds = {text.split()[0] for text in self.instructions}
        broken = {
            "no wgmma": hopper and wide and not self.opcodes()["HGMMA"],
            "no asynchronous 16-byte loads": not any(re.match(r"LDGSTS.*\.128", kind) for kind in kinds),
            "no 16-byte stores": wide and not any(re.match(r"STG.*\.128", kind) for kind in kinds),
        }
        return [fault for fault, found in broken.items() if found]

    def pass_faults(self) -> list[str]:
        """Of `gemm.finish` on large matrices, which memory bounds. It may store two rows of column sums as scalars."""
        accesses = Counter(text.split()[0] for text in self.instructions if text.startswith(("LDG", "STG")))
        narrow = accesses.total() - accesses["LDG.E.128"] - accesses["STG.E.128"] - min(2, accesses["STG.E"])
        broken = {
            "no 16-byte accesses": not (accesses["LDG.E.128"] and accesses["STG.E.128"]),
            "accesses under 16 bytes": narrow,
            "a tile goes through shared memory": self.shared_bytes > _SUMS_SHARED_BYTES,
        }
        return [fault for fault, found in broken.items() if found]

    def peer_faults(self, multicast: bool) -> list[str]:
        """Of `kernels.exchange`: copy in, barrier, sum and spread, barrier, copy out."""
        letters = "".join(
            next((letter for letter, pattern in _LETTERS.items() if re.match(pattern, text)), "")
            for text in self.instructions
        )
        barrier = "BFIRXAIB*FIB+" if multicast else "BRXAIB+"
        broken = {
            "fences out of order": not re.fullmatch(f"[vn]+{barrier}[vnmw]+{barrier}[vnB]+", letters),
            "no multimem": multicast and not {"m", "w"} <= set(letters),
            # Only each barrier's count and the report of a failure are not whole vectors.
            "accesses under 16 bytes": letters.count("n") > 3,
            "too many registers": self.registers > _PEER_REGISTERS,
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
