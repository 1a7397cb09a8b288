"""The machine code of a tile. LLVM tunes it for each processor, at times to half its speed."""

import os
import platform
import re
import subprocess
import sys

import pytest

pytest.importorskip("numba")
pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="tiles are for x86")

AVX2 = "+avx,+avx2,+fma"
PRINT_ASSEMBLY = """
import numba
from paramreg.kernels import tiles

names = ", ".join(f"x{n}" for n in range(14))
tile = numba.njit(eval(f"lambda {names}: tiles.multiply({names})"), no_cpython_wrapper=True)
tile.compile((numba.int64,) * 14)
print(tile.inspect_asm(tile.signatures[0]))
"""


@pytest.mark.parametrize(
    ("processor", "features", "sums"),
    [
        ("haswell", AVX2, 12),
        ("znver3", AVX2, 12),
        ("skylake-avx512", f"{AVX2},+avx512f", 24),
        ("znver3", f"{AVX2},+avx512f", 24),
    ],
)
def test_sums_stay_in_registers(processor, features, sums):
    target = os.environ | {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features}
    assembly = subprocess.check_output(
        [sys.executable, "-c", PRINT_ASSEMBLY], env=target, text=True
    )
    loops = [block for block in re.split(r"\.LBB\w+", assembly) if "vfmadd" in block]
    assert max(loop.count("vfmadd") for loop in loops) == sums
    assert not re.findall(r"vmov.ps\s+%[yz]mm\d+, .*\(%r[sb]p\)", "".join(loops))
