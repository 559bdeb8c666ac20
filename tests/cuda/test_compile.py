"""NVIDIA's own compiler on every variant that ships. It needs no driver."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from nbkit.backend.cuda import sources

nvrtc = pytest.importorskip("cupy").cuda.nvrtc


def report(module, capability):
    program = nvrtc.createProgram(module.source(), module.file, [], [])
    options = [*sources.OPTIONS, "-ftz=true", f"-arch=sm_{capability}", "--ptxas-options=-v"]
    try:
        nvrtc.compileProgram(program, options)
    except nvrtc.NVRTCError:
        pytest.fail(f"{module}: {nvrtc.getProgramLog(program)}")
    log = nvrtc.getProgramLog(program)
    nvrtc.destroyProgram(program)
    return log


@pytest.mark.parametrize("capability", [75, 80, 90])
def test_every_variant_compiles_without_spills_or_warnings(capability):
    modules = sources.every_module(tensor_cores=capability >= 80)
    report(sources.UPDATE, capability)  # CuPy loads the library on first use, not thread-safely.
    with ThreadPoolExecutor(2) as pool:
        logs = list(pool.map(lambda module: report(module, capability), modules))
    pattern = r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads"
    for module, log in zip(modules, logs, strict=True):
        kernels = module.source().count("__global__")
        assert re.findall(pattern, log) == [("0", "0", "0")] * kernels, (module, log)
        assert "warning" not in log, (module, log)
