import numpy as np

from nbkit.backend import Plan, ops
from nbkit.backend.elementwise import Apply, Elementwise, Function, Layout, Read, Write
from tests.support.harness import Bench


def chain(plan, x, length):
    """Doubles `x` so many times."""
    flat = Layout((1,))
    for _ in range(length):
        values, x = (Read(x, flat), Apply(Function.ADD, (0, 0))), plan.buffer(x.shape)
        plan.add(Elementwise(x.shape, values, (Write(1, x, flat),)))
    return x


def test_working_memory_is_reused_but_not_that_which_is_kept(device):
    bench, plan = Bench(device), Plan()
    early = chain(plan, bench.put(-np.ones(64)), 1)
    late = chain(plan, early, 9)
    program = plan.compile(device, keep=(early, late))
    program.run()
    assert program.nbytes == 3 * 64 * 4
    assert (bench.get(early)[0], bench.get(late)[0]) == (-2, -1024)


def test_python_steps_in_between_two_segments(device):
    def subtract_one(array):
        array -= 1

    bench, plan = Bench(device), Plan()
    middle = chain(plan, bench.put([-1]), 2)
    plan.add(ops.Call(subtract_one, (middle,)))
    out = chain(plan, middle, 1)
    program = plan.compile(device, keep=(out,))
    program.run()
    assert len(program.segments) == 3
    assert bench.get(out)[0] == -10
