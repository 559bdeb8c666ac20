"""A PyTorch module with a frozen part in bfloat16 or float16."""

import runpy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import nbkit as nk
from tests.support import small
from tests.support.torch_modules import seeded

each_type = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


class Tuned(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        layers = nn.Conv2d(3, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU()
        self.backbone = nn.Sequential(*layers).to(dtype).requires_grad_(False)
        self.head = nn.Conv2d(6, 3, 1)

    def forward(self, x):
        return self.head(self.backbone(x.to(self.backbone[0].weight.dtype)).float())


def new_run(dtype, optimizer=None, **options):
    module = seeded(lambda: Tuned(dtype))
    return nk.Run(module, small.crops(), optimizer or nk.SGD(0.05), **options)


def assert_identical(first, second):
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=0)


@each_type
def test_it_trains_as_in_a_plain_loop_and_keeps_its_type(dtype, tmp_path):
    module, run = seeded(lambda: Tuned(dtype)), new_run(dtype, validation=small.held_out())
    optimizer = torch.optim.SGD(module.head.parameters(), 0.05)
    for step in range(20):
        x, y = (torch.tensor(a).movedim(3, 1).contiguous() for a in small.crops().batch(step))
        optimizer.zero_grad()
        nn.functional.mse_loss(module(x), y).backward()
        optimizer.step()
    run.fit(20)
    assert_identical(run.model.backbone.state_dict(), module.backbone.state_dict())
    torch.testing.assert_close(run.model.head.state_dict(), module.head.state_dict())
    run.save_weights(path := tmp_path / "weights.safetensors")
    assert_identical(load_file(path), run.model.state_dict())
    torch.testing.assert_close(run.to_torch()(x), run.model(x), rtol=0, atol=0.03)


@each_type
def test_it_rewinds_saves_and_resumes(dtype, tmp_path):
    with new_run(dtype, directory=tmp_path) as first:
        first.fit(6)
    loaded = nk.Run.load(tmp_path, small.crops(), model=Tuned(dtype))
    resumed = nk.Run(Tuned(dtype), small.crops(), nk.SGD(0.05), directory=tmp_path)
    whole = new_run(dtype)
    whole.fit(9)
    for run in loaded, resumed, first.fork(3):
        run.step(9 - run.steps_done)
        assert_identical(run.model.state_dict(), whole.model.state_dict())
    name = str(dtype).removeprefix("torch.")
    with pytest.raises(ValueError, match=f"backbone.0.weight was {name}, but is float32"):
        nk.load_model(tmp_path, model=Tuned(torch.float32))


@pytest.mark.slow
def test_a_script_repeats_it(tmp_path):
    (run := new_run(torch.bfloat16)).fit(3)
    run.to_script(tmp_path / "script.py")
    repeated = runpy.run_path(str(tmp_path / "script.py"))["run"]
    assert_identical(repeated.model.state_dict(), run.model.state_dict())


@each_type
def test_it_cannot_be_trained(dtype):
    message = rf"backbone.0.weight is {str(dtype)[6:]}.*\.float\(\)\.requires_grad_\(\)"
    with pytest.raises(ValueError, match=message):
        new_run(dtype).unfreeze("backbone")
    for key in "backbone", "backbone.*":
        with pytest.raises(ValueError, match=message):
            new_run(dtype, {key: nk.Adam(), "default": nk.Adam()})
    with pytest.raises(TypeError, match=r"freeze that part with \.requires_grad_\(False\)"):
        nk.Run(Tuned(dtype).requires_grad_(), small.crops(), nk.Adam())
