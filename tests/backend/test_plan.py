import numpy as np

import nbkit as nk
from nbkit.backend import Plan, get_device, ops
from nbkit.nn.recording import Recording
from tests.support.harness import Bench

DOUBLE_BELOW_ZERO = ops.Activation(ops.Curve.LEAKY, 2.0)


def chain(plan, x, length):
    for _ in range(length):
        x, earlier = plan.buffer(x.shape), x
        plan.add(ops.Activate(earlier, x, DOUBLE_BELOW_ZERO))
    return x


def test_working_memory_is_reused_but_not_that_which_is_kept(device):
    bench, plan = Bench(device), Plan()
    early = chain(plan, bench.put(-np.ones(64)), 1)
    late = chain(plan, early, 9)
    program = plan.compile(device, keep=(early, late))
    program.run()
    assert program.nbytes == 3 * 64 * 4
    assert (bench.get(early)[0], bench.get(late)[0]) == (-2, -1024)


def test_activations_are_fused_both_ways():
    bench, plan = Bench(get_device("reference")), Plan()
    model = nk.Sequential(nk.Conv(4, 3), nk.ReLU(), nk.Conv(2, 3)).build((5, 5, 3))
    y, backward = model._record(Recording(plan), bench.blank(1, 5, 5, 3))
    assert backward(bench.blank(*y.shape), False) is None
    kinds = [type(op) for op in plan.compile(bench.device).operations]
    assert kinds.count(ops.Convolve) == 3
    assert not {ops.Activate, ops.Gate} & set(kinds)


def test_a_kept_output_is_not_fused_away(device):
    bench, plan = Bench(device), Plan()
    raw = plan.buffer((1, 1, 1, 1))
    plan.add(ops.Convolve(bench.put([[[[3]]]]), bench.put([[[[-1]]]]), raw, ops.Window()))
    out = chain(plan, raw, 1)
    program = plan.compile(device, keep=(raw, out))
    program.run()
    assert (bench.get(raw).item(), bench.get(out).item()) == (-3, -6)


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
