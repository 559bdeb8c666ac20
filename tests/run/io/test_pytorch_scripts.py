"""`to_script` for PyTorch modules and datasets."""

import runpy
import subprocess
import sys
import threading
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import nbkit as nk
from tests.support import small

pytestmark = pytest.mark.usefixtures("in_tmp_path", "threads")


def repeated(run):
    run.step(3)
    run.set(learning_rate=0.02)
    run.step(3)
    text = run.to_script("again.py")
    again = runpy.run_path("again.py")["run"]
    small.assert_same_weights(again, run)
    np.testing.assert_array_equal(again.history["loss"], run.history["loss"])
    return text


def test_a_module_keeps_its_hooks_modes_and_ties_and_a_loader_its_sampler():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
            self.norm, self.drop = nn.BatchNorm1d(4).eval(), nn.Dropout()
            self.last, self.tied = nn.Linear(4, 4), nn.Linear(4, 4)
            self.tied.weight, self.head = self.last.weight, lambda x: self.tied(self.last(x))

        def forward(self, x):
            return self.head(self.drop(self.norm(self.first(x))))

    model = Net()
    model.last.bias.register_hook(lambda gradient: 3 * gradient)
    dataset = TensorDataset(torch.rand(20, 4), torch.arange(20) % 4)
    loader = DataLoader(dataset, 3, sampler=WeightedRandomSampler(range(20), 10), drop_last=True)
    loss = nn.CrossEntropyLoss(torch.arange(1.0, 5))
    text = repeated(
        nk.Run(model, loader, nk.SGD(0.1), loss=loss, validation=DataLoader(dataset, 7))
    )
    assert "class Net(nn.Module):" in text
    assert "batch_size=7" in text


@pytest.mark.parametrize("container", [dict, OrderedDict])
def test_a_step_keeps_the_globals_that_it_reads_whatever_their_names(container):
    data, model = torch.linspace(1, 2, 5), nn.Linear(2, 1).requires_grad_(False)

    @torch.no_grad()
    def teacher(x):
        return model(x)

    def step(student, batch):
        weights = data[batch["ids"] % 5]
        return (weights * (student(batch["x"][0]) - teacher(batch["x"][1]))[:, 0] ** 2).mean()

    x = np.random.default_rng(0).random((2, 9, 2), np.float32)
    arrays = nk.Arrays(container(ids=2**60 + np.arange(9), x=tuple(x)), batch_size=4)
    repeated(nk.Run(nn.Linear(2, 1), arrays, nk.Adam(), training_step=step))


def test_a_librarys_functions_are_imported_and_an_optimizer_from_an_edit_is_defined():
    class Signs(torch.optim.Optimizer):
        def __init__(self, parameters, lr):
            super().__init__(parameters, {"lr": lr})

        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                for parameter in group["params"]:
                    parameter -= group["lr"] * parameter.grad.sign()

    loss = {nn.functional.l1_loss: 1.0, lambda output, _: output.square().mean(): 0.5}
    run = nk.Run(nn.Linear(2, 2), DataLoader(torch.rand(6, 2), 2), nk.Adam(), loss=loss)
    run.step()
    run.swap(nk.TorchOptimizer(Signs, 0.01))
    text = repeated(run)
    assert "from torch.nn.functional import l1_loss" in text
    assert "class Signs(" in text


def test_a_native_model_on_a_list_of_views_stores_each_sample_once():
    x = torch.rand(100, 500)
    repeated(nk.Run(nk.Dense(500), [(row,) for row in x], nk.Adam(), batch_size=2))
    assert Path("again.inputs.pickle").stat().st_size < 1.5 * x.nbytes


def test_what_cannot_be_pickled_is_named_and_nothing_is_written():
    (dataset := TensorDataset(torch.rand(4, 2))).lock = threading.Lock()
    run = nk.Run(nn.Linear(2, 2), dataset, nk.Adam(), batch_size=2)
    with pytest.raises(TypeError, match=r"a copy of data, which cannot be pickled.*lock"):
        run.to_script("again.py")
    assert not list(Path().iterdir())


PROGRAM = """
import dataclasses
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset
import nbkit as nk

@dataclasses.dataclass
class Config:
    width: int = 3

config, device, rng = Config(5), torch.device("cpu"), np.random.default_rng()
data = [torch.randint(0, 9, (2 + n % 7,)) for n in range(30)]

class Words(Dataset):
    def __len__(self):
        return len(data)

    def __getitem__(self, index):
        return data[index], rng.random()

def collate(samples):
    ids = nn.utils.rnn.pad_sequence([ids for ids, _ in samples], batch_first=True)
    return {"ids": ids, "y": torch.tensor([y for _, y in samples]) + torch.rand(())}

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, config.width)

    def forward(self, ids):
        return F.dropout(self.table(ids), 0.2, self.training).sum((1, 2)) / config.width

def step(model, batch, device=device):
    return F.mse_loss(model(batch["ids"].to(device)), batch["y"])

torch.set_num_threads(2)
loader = DataLoader(Words(), 4, shuffle=True, collate_fn=collate, num_workers=1)
run = nk.Run(Net(), loader, nk.Adam(0.01), training_step=step, seed=5)
run.fit(steps=6)
run.set_data(batch_size=3)
run.fit(steps=6)
run.to_script("again.py")
run.save_weights("first.safetensors")
"""


@pytest.mark.slow
def test_a_program_and_its_script_give_the_same_bits_in_processes_of_their_own():
    Path("first.py").write_text(PROGRAM)
    subprocess.run([sys.executable, "first.py"], check=True)
    Path("first.py").unlink()
    with Path("again.py").open("a") as file:
        file.write('run.save_weights("again.safetensors")\n')
    subprocess.run([sys.executable, "-W", "error::UserWarning", "again.py"], check=True)
    assert Path("again.safetensors").read_bytes() == Path("first.safetensors").read_bytes()
