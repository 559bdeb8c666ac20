"""Compiles CUDA source for the CPU with emulate.hpp, and runs its kernels."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import threading
from pathlib import Path

HEADER = Path(__file__).with_name("emulate.hpp")
CACHE = Path(__file__).parents[3] / "build/emulated"
FLAGS = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-gnu-unique", "-w"]
if os.environ.get("NBKIT_EMULATION_ASAN"):  # It cannot follow fibers, so stacks go unchecked.
    FLAGS += ["-fsanitize=address", "--param=asan-stack=0", "-g1"]


@functools.cache
def build(source):
    names = re.findall(r"__global__ void (?:__launch_bounds__\(\w+\) )?(\w+)\(", source)
    text = "\n".join([HEADER.read_text(), source, *(f"EXPORT_KERNEL({name})" for name in names)])
    path = CACHE / f"{hashlib.sha256((text + str(FLAGS)).encode()).hexdigest()[:24]}.so"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        command = ["g++", *FLAGS, "-x", "c++", "-", "-o", partial]
        done = subprocess.run(command, input=text, text=True, capture_output=True)
        if done.returncode:
            raise RuntimeError(f"The kernel does not compile:\n{done.stderr}")
        partial.replace(path)
    return ctypes.CDLL(path)


_one_at_a_time = threading.Lock()  # The emulator has global state.


def run(function, grid, threads, arguments, falling):
    """`arguments` are the raw bytes of each, as CuPy hands them to the driver."""
    held = [ctypes.create_string_buffer(argument, 16) for argument in arguments]
    function.restype = ctypes.c_char_p
    with _one_at_a_time:
        problem = function(
            (ctypes.c_int * 5)(*grid, threads, falling),
            (ctypes.c_void_p * len(held))(*map(ctypes.addressof, held)),
            (ctypes.c_int * len(held))(*map(len, arguments)),
            len(held),
        )
    if problem:
        raise RuntimeError(f"{function.__name__}: {problem.decode()}")
