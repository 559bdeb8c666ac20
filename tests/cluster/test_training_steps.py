"""Training steps and accumulated batches on workers."""

import pytest

import nbkit as nk
import nbkit.functional as F
from tests.cluster.test_data_parallel import assert_close, assert_ranks_identical
from tests.run.engine.test_steps_beside_pytorch import torch_gan_run
from tests.run.engine.test_training_step import poisoned, steered
from tests.support import small, steps
from tests.support.marks import first_quick


@pytest.mark.slow
@pytest.mark.parametrize("make", [steps.gan_run, steps.diffusion_run, torch_gan_run])
def test_a_worker_gives_the_same_bits(sessions, threads, make):
    threads(1)  # As the worker has. PyTorch's sums depend on it.
    here, there = (steered(make(accumulate=2, on=at)) for at in (None, *sessions(1)))
    small.assert_same_run(here, there)


@pytest.mark.parametrize("accumulate", first_quick([1, 2]))
@pytest.mark.parametrize("name", first_quick(list(steps.RUNS)))
def test_a_shared_batch_matches_one_worker_and_replays(sessions, name, accumulate):
    on = sessions(2)
    one, many = (steered(steps.RUNS[name](5, accumulate=accumulate, on=at)) for at in (None, on))
    assert_close(one, many, 1e-4)
    assert_ranks_identical(many, on)
    small.assert_same_weights(many.replay(progress=False), many)


def test_every_rank_undoes_a_step_whose_later_phase_is_not_finite(sessions):
    def generator(model, batch):
        return steps.generator(model, batch) + F.mean(F.log(batch[1]))

    on, phases = sessions(2), {"d": steps.critic, "g": generator}
    run = nk.Run(steps.GAN(), poisoned(2), steps.two_optimizers(), training_step=phases, on=on)
    run.step(3)
    before = run.model
    with pytest.warns(UserWarning, match="diverged at step 3"):
        run.fit(2, progress=False)
    small.assert_same_weights(run, before)
    assert_ranks_identical(run, on)
