"""Logged images and TensorBoard's files, from a run on a worker."""

import numpy as np

import nbkit as nk
from nbkit.run.state import logged_images
from tests.support import events, small


def test_a_workers_images_and_event_files_are_those_of_a_local_run(session, tmp_path):
    x = np.ones((2, 8, 8, 3), np.float32)

    def sample(moment):
        moment.log_image("output", moment.ema_model(x))

    callbacks = [nk.every(1, sample), nk.TensorBoard(tmp_path / "logs")]
    remote = small.run(ema=0.9, callbacks=callbacks, on=session, directory=tmp_path / "run")
    local = small.run(ema=0.9, callbacks=callbacks[:1])
    for run in remote, local:
        run.step(4)
        run.step(5)
        run.rewind(6)
        run.set(learning_rate=0.01)
        run.step(2)
        run._view.driver.suspend()
        run.step(2)
    small.assert_same_images(remote.images, local.images)
    events.assert_has_history(tmp_path / "logs", remote)
    small.assert_same_images(remote.fork(5, device="cpu").images, local.fork(5).images)
    remote.close()
    small.assert_same_images(nk.Run.load(tmp_path / "run", small.crops()).images, local.images)


def test_the_client_drops_the_images_that_the_worker_thins_out(session):
    def log(moment):
        for name in range(logged_images.MOST // 4):
            moment.log_image(str(name), np.full((2, 2), moment.step))

    remote, local = (small.run(callbacks=[nk.every(1, log)], on=on) for on in (session, None))
    for run in remote, local:
        run.step(4)
        run.step(2)
    assert len(remote.images["0"]) == 4
    small.assert_same_images(remote.images, local.images)
