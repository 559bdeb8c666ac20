import contextlib
import errno
import multiprocessing
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from PIL import Image

import nbkit as nk
from nbkit.run.io import autosave, storage
from tests.support import devices, modules, small, stored
from tests.support.marks import first_quick
from tests.support.twins import twin

FILES = Path(__file__).parents[2] / "files"


@pytest.fixture
def photos(tmp_path):
    folder = tmp_path / 'it\'s "photos"'
    folder.mkdir()
    for i, pixels in enumerate(small.pictures(5)):
        Image.fromarray(pixels).save(folder / f"{i}.bmp")
    return folder


def from_folder(photos, rate=2e-3, **arguments):
    train, held_out = nk.get_images(photos).split(0.2)
    data = nk.Crops(train, 8, 4, noise=0.05, steps_per_epoch=5)
    return small.run(nk.Adam(rate), data, validation=held_out, validate_every=4, **arguments)


def steered(run):
    run.fit(steps=6, progress=False)
    run.set(schedule=nk.WarmupSchedule(2, nk.PiecewiseSchedule([(0, 1), (9, 0.5)])))
    run.step(3)
    run.swap(nk.GradientDescentMomentum(0.05, 0.9))
    run.step(2)
    return run


def test_a_loaded_run_has_everything_and_goes_on_identically(photos, tmp_path):
    run = steered(from_folder(photos, name="a"))
    run.save(tmp_path / "new/a.nbkit")
    loaded = nk.Run.load(tmp_path / "new/a.nbkit")
    assert (loaded.name, list(map(str, loaded.edits))) == ("a", list(map(str, run.edits)))
    small.assert_same_weights(nk.load_model(tmp_path / "new/a.nbkit"), run)
    small.assert_same_weights(nk.load_model(tmp_path / "new/a.nbkit", best=True), run.best)
    for each in run, loaded:
        each.step(6)
    small.assert_same_weights(loaded, run)
    np.testing.assert_equal(loaded.history.to_dict(), run.history.to_dict())


def test_a_file_moves_between_back_ends(photos, tmp_path):
    run = steered(from_folder(photos, device=devices.make("emulated-fma")))
    run.save(tmp_path / "a")
    moved = nk.Run.load(tmp_path / "a", device="reference")
    small.assert_same_weights(moved, run)
    for each in run, moved:
        each.step(5)
    np.testing.assert_allclose(moved.history["loss"], run.history["loss"], rtol=1e-5)
    with pytest.warns(UserWarning, match="computed with cuda.*differ by rounding"):
        moved.rewind(3)


def test_moved_images_can_be_given_but_changed_ones_are_refused(photos, tmp_path):
    from_folder(photos).save(tmp_path / "a")
    moved = photos.rename(tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match=r"\.bmp is missing.*data="):
        nk.Run.load(tmp_path / "a")
    recipe = from_folder(moved)._view.recipe
    assert nk.Run.load(tmp_path / "a", recipe.data, validation=recipe.validation).steps_done == 0

    changed = moved.rename(photos) / recipe.data.images.names[1]
    content = bytearray(changed.read_bytes())
    content[1000] ^= 1
    changed.write_bytes(content)
    with pytest.raises(ValueError, match=f"images differ \\(changed: {changed.name}\\)"):
        nk.Run.load(tmp_path / "a")


def test_data_from_memory_must_be_given_again_and_be_the_same(tmp_path):
    small.run(validation=small.held_out()).save(tmp_path / "a")
    with pytest.raises(ValueError, match=r"did not come from files.*data=\.\.\."):
        nk.Run.load(tmp_path / "a")
    with pytest.raises(ValueError, match=r"data's noise was 0\.05 and is now 0\.1"):
        nk.Run.load(tmp_path / "a", small.crops(noise=0.1))
    with pytest.warns(UserWarning, match="not validated"):
        nk.Run.load(tmp_path / "a", small.crops())


class Sawtooth(nk.Schedule):
    period: float = 2.0

    def get_learning_rate(self, learning_rate, epoch):
        return learning_rate * (1 - np.fmod(epoch, self.period) / self.period / DEPTH)


DEPTH = 2


def test_a_users_class_is_stored_by_name_and_must_be_handed_in(photos, tmp_path):
    run = from_folder(photos)
    run.set(schedule=Sawtooth(3))
    run.save(tmp_path / "a")
    with pytest.raises(TypeError, match=r"your own class Sawtooth.*types=\[Sawtooth\]"):
        nk.Run.load(tmp_path / "a")
    assert nk.Run.load(tmp_path / "a", types=[Sawtooth]).optimizers["default"].schedule.period == 3
    assert nk.load_model(tmp_path / "a").built  # The model has no need of it.
    edited = type("Sawtooth", (Sawtooth,), {"get_learning_rate": lambda self, rate, epoch: rate})
    with pytest.warns(UserWarning, match="source of Sawtooth is not what it was"):
        nk.Run.load(tmp_path / "a", types=[edited])


def test_a_wrong_file_is_told_apart(tmp_path, monkeypatch):
    good, path = tmp_path / "good", tmp_path / "bad"
    small.run().save(good)
    whole = good.read_bytes()
    monkeypatch.setattr(storage, "VERSION", storage.VERSION + 1)
    small.run().save(path)
    monkeypatch.undo()
    torch.save({"a": torch.zeros(3)}, tmp_path / "torch.pt")
    weights = {"a": np.zeros(3)}
    cases = [
        (path.read_bytes(), "from a newer nbkit"),
        *((whole[:size], "it is cut short") for size in (0, 5, 20, 900, len(whole) - 1)),
        *((data, "not an nbkit checkpoint") for data in (b"hello, world", b"\0" * 99)),
        ((tmp_path / "torch.pt").read_bytes(), "not an nbkit checkpoint"),
        (safetensors.numpy.save(weights), "not an nbkit checkpoint"),
        (safetensors.numpy.save(weights, {"format": "pt"}), "not an nbkit checkpoint"),
        (whole[:-9] + bytes([whole[-9] ^ 4]) + whole[-8:], "is damaged"),
        (whole.replace(b'\\"seed\\":0', b'\\"seed\\":1'), "is damaged"),
    ]
    for content, message in cases:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"bad .*{message}"):
            nk.load_model(path)


def stored_recipe():
    """What made tests/files/version-1.nbkit."""
    train, held_out = nk.sample_images().split(0.1)
    data = nk.Crops(train, 8, 4, noise=0.05, steps_per_epoch=5)
    run = small.run(small.two_groups(), data, validation=held_out, validate_every=4, seed=7)
    run.fit(steps=6, progress=False)
    run.set("encoder", schedule=nk.CosineSchedule(9), nesterov=True)
    run.freeze("default")
    run.step(2)
    run.unfreeze()
    run.reset("encoder")
    run.swap(nk.RMSProp(1e-3, eps=1e-3), "default")
    run.step(3)
    return run


@pytest.mark.filterwarnings("ignore:Part of this run was computed")
def test_a_version_1_file_opens_whole_and_still_replays():
    loaded, expected = nk.Run.load(FILES / "version-1.nbkit"), stored_recipe()
    assert list(map(str, loaded.edits)) == list(map(str, expected.edits))
    assert loaded.best.step == expected.best.step
    for run in loaded, expected:
        run.step(4)
    for run in loaded.replay(progress=False), expected:
        for key in "loss", "learning_rate/encoder":
            np.testing.assert_allclose(run.history[key], loaded.history[key], rtol=1e-4)


@pytest.mark.filterwarnings("ignore:Part of this run was computed")
@pytest.mark.parametrize(
    ("name", "data", "make"),
    [
        ("version-1-masks", stored.masks_data, stored.masks_run),
        ("version-1-no-data", stored.no_data, stored.no_data_run),
        ("version-2", stored.stains_data, None),
        ("version-3", stored.stains_data, None),
        ("version-3-scribbles", stored.scribbles_data, None),
        ("version-3-self-supervised", stored.self_supervised_data, None),
        ("version-4-volumes", stored.volumes_data, None),
    ],
)
def test_a_stored_run_keeps_its_batches_also_where_its_data_is_now_read_otherwise(
    tmp_path, name, data, make
):
    loaded = nk.Run.load(FILES / f"{name}.nbkit", data())
    loaded.save(tmp_path / "again")
    runs = [loaded, nk.Run.load(tmp_path / "again", data())]
    if make is not None:
        (tmp_path / "run.nbkit").write_bytes((FILES / f"{name}.nbkit").read_bytes())
        runs.append(make(directory=tmp_path))
    for run in runs:
        assert run.steps_done >= 10
        replayed = run.replay(progress=False).history["loss"]
        np.testing.assert_allclose(replayed, loaded.history["loss"], rtol=1e-4)
        run.close()


@pytest.mark.filterwarnings("ignore:Part of this run was computed", "ignore:The images have")
def test_a_stored_run_goes_on_with_its_changed_loss_and_data_and_its_average():
    fresh = stored.steered_run()
    loaded = nk.Run.load(FILES / "version-3-steered.nbkit", fresh._view.recipe.data)
    for run in fresh, loaded:
        run.step(2)
    np.testing.assert_allclose(fresh.history["loss"], loaded.history["loss"], rtol=1e-4)
    for key, values in fresh.ema_model.state_dict().items():
        np.testing.assert_allclose(loaded.ema_model.state_dict()[key], values, atol=1e-5)


@pytest.mark.filterwarnings("ignore:Part of this run was computed")
def test_a_stored_module_goes_on_with_its_terms_and_its_random_numbers():
    types = [*modules.TYPES, stored.quartic]
    loaded = nk.Run.load(FILES / "version-3-module.nbkit", stored.stains_data(), types)
    assert loaded.steps_done == 10
    loaded.step(2)
    (fresh := stored.module_run()).step(12)
    for run in fresh, loaded.replay(progress=False):
        for key in "loss", "loss/kl", "loss/quartic":
            np.testing.assert_allclose(run.history[key], loaded.history[key], rtol=1e-3)


def test_no_flipped_bit_loads_wrongly_or_gives_a_stray_error(tmp_path, rng):
    run = small.run(validation=small.held_out(), validate_every=2)
    run.step(4)
    run.save(path := tmp_path / "run.nbkit")
    whole, expected = path.read_bytes(), storage.read(path)
    header = 8 + int.from_bytes(whole[:8], "little")
    for bit in [*rng.integers(8 * header, size=1500), *rng.integers(8 * len(whole), size=300)]:
        flipped = bytearray(whole)
        flipped[bit // 8] ^= 1 << bit % 8
        path.write_bytes(flipped)
        with contextlib.suppress(storage.CheckpointError):
            np.testing.assert_equal(storage.read(path), expected)


def test_the_header_does_not_grow_with_the_number_of_images(tmp_path):
    def header_bytes(count):
        data = nk.Crops(np.zeros((count, 8, 8, 3), np.uint8), 8, 4)
        small.run(data=data).save(tmp_path / "run.nbkit")
        return int.from_bytes((tmp_path / "run.nbkit").read_bytes()[:8], "little")

    assert header_bytes(2000) < header_bytes(5) + 200


def test_stored_models_give_results_in_the_right_units():
    masks = nk.load_model(FILES / "version-1-masks.nbkit")
    found = masks.predict(stored.COUNTS[0])[..., 0] > 0.5
    assert (found == (stored.COUNTS[0] > 2000)).mean() > 0.9
    with pytest.warns(UserWarning, match="far outside the training range"):
        masks.predict(stored.COUNTS[0].astype(np.float32))
    stains = nk.load_model(FILES / "version-2.nbkit")
    result = stains.predict(stored.COUNTS.astype(np.float32), axes="CYX")
    np.testing.assert_allclose(65535 * result, np.moveaxis(stored.COUNTS, 0, 2), atol=400)


def test_the_weights_file_loads_into_the_same_pytorch_model(tmp_path):
    run = small.run()
    module = twin(run.model, torch.float32)
    run.step(5)
    run.save_weights(tmp_path / "weights.safetensors")
    safetensors.torch.load_model(module, tmp_path / "weights.safetensors")
    x = torch.rand(1, 3, 8, 8)
    expected = module(x)[0].permute(1, 2, 0).detach()
    np.testing.assert_allclose(run.predict(x[0].permute(1, 2, 0).numpy()), expected, atol=1e-6)


@pytest.mark.parametrize("source", first_quick(["folder", "arrays", "images"]))
def test_the_script_repeats_the_run_in_a_new_process(photos, tmp_path, source):
    run = from_folder(photos)
    if source == "arrays":
        data = nk.Arrays(np.stack(small.pictures(6, 8, 8)), batch_size=4)
        run = nk.Run(steered(run).model, data, nk.Adam(), loss="l1", validation=data, seed=3)
    elif source == "images":
        model = nk.Sequential(nk.Conv(12, 3, name='"""\nraise'), nk.PixelShuffle(2))
        run = nk.Run(model, small.crops(scale=2), nk.Adam(), validation=small.held_out())
    steered(run).set(schedule=Sawtooth())
    run.step(4)
    if source == "folder":
        assert len(run.to_script().splitlines()) < 55
    else:
        with pytest.raises(ValueError, match=r"to_script\(path\)"):
            run.to_script()
    script = tmp_path / "again.py"
    script.write_text(run.to_script(script) + "run.save('result')")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr + script.read_text()
    small.assert_same_weights(nk.load_model(tmp_path / "result"), run)


def test_running_the_same_cell_again_finishes_the_saved_target(photos, tmp_path, capsys):
    def cell():
        run = from_folder(photos, directory=tmp_path / "saves")
        run.fit(steps=30, progress=False)
        return run

    first = from_folder(
        photos, directory=tmp_path / "saves", callbacks=nk.every(11, lambda _: first.pause())
    )
    first.fit(steps=30, progress=False)
    shutil.copytree(tmp_path / "saves", tmp_path / "as killed")
    first.close()
    shutil.copy(tmp_path / "as killed/run.nbkit", tmp_path / "saves")
    straight = from_folder(photos)
    straight.step(30)
    for said in "going on from step 11", "has reached this target":
        run = cell()
        assert said in capsys.readouterr().out
        small.assert_same_weights(run, straight)
    run.fit(steps=2, progress=False)
    assert nk.Run.load(tmp_path / "saves").steps_done == 32


def test_a_different_recipe_is_reported_and_nothing_is_overwritten(photos, tmp_path):
    with from_folder(photos, directory=tmp_path / "saves") as run:
        run.step(3)
    saved = (tmp_path / "saves/run.nbkit").read_bytes()
    with pytest.raises(ValueError, match=r"learning_rate was 0\.002 and is now 0\.01; seed was 0"):
        from_folder(photos, 0.01, seed=1, directory=tmp_path / "saves")
    recipe, options = run._view.recipe, {"directory": tmp_path / "saves"}
    with pytest.raises(ValueError, match="the starting weights differ"):
        nk.Run(
            run.model,
            recipe.data,
            nk.Adam(2e-3),
            validation=recipe.validation,
            **options,
        )
    with pytest.raises(FileExistsError, match="holds a run already"):
        run.fork(**options)
    (photos / "2.bmp").unlink()
    with pytest.raises(ValueError, match=r"images differ \(gone: .*2\.bmp"):
        from_folder(photos, **options)
    assert (tmp_path / "saves/run.nbkit").read_bytes() == saved


def keep_saving(directory, ready):
    autosave.INTERVAL, autosave.SHARE = 0, 1
    run = small.run(directory=directory)
    run.step(1)
    ready.send(run.steps_done)
    run.start()
    time.sleep(60)


@pytest.mark.parametrize("kills", first_quick([5, 50]))
def test_each_kill_leaves_a_checkpoint_and_a_live_process_holds_the_lock(tmp_path, kills):
    context, rng = multiprocessing.get_context("forkserver"), random.Random(0)
    context.set_forkserver_preload(["nbkit", "filelock", "torch", "safetensors.torch", "pytest"])
    done = torn = 0
    for kill in range(kills):
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=keep_saving, args=(tmp_path, sender))
        process.start()
        assert receiver.poll(60)
        assert receiver.recv() == done + 1
        if kill == 0:
            with pytest.raises(RuntimeError, match="perhaps in another kernel"):
                small.run(directory=tmp_path)
            with pytest.raises(RuntimeError, match="perhaps in another kernel"):
                small.run().save(tmp_path / "run.nbkit")
        time.sleep(rng.uniform(0, 0.03))
        process.kill()
        process.join()
        torn += any(tmp_path.glob("*.partial"))
        loaded = nk.Run.load(tmp_path, small.crops())
        assert loaded.steps_done > done
        done = loaded.steps_done
    assert torn > 0 or kills < 50, "no kill came in the middle of a save"
    small.assert_same_weights(loaded, loaded.replay(progress=False))


def test_a_full_disk_leaves_the_earlier_checkpoint_whole_and_the_run_alive(tmp_path):
    run = small.run(directory=tmp_path)
    run.step(3)
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))  # Writes really fail halfway.
    try:
        with (
            pytest.warns(UserWarning, match="Could not save.*run goes on") as caught,
            pytest.raises(OSError, match=r"Could not save step 8 .* at step 3\."),
        ):
            run.fit(steps=5, progress=False)
        with pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
            run.save(tmp_path / "run.nbkit")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (len(caught), run.state, run.steps_done) == (1, "idle", 8)
    assert nk.Run.load(tmp_path, small.crops()).steps_done == 3
    assert not any(tmp_path.glob("*.partial"))
    run.step(1)
    assert nk.Run.load(tmp_path, small.crops()).steps_done == 9


@pytest.mark.parametrize("killed_at", first_quick([3, 12, 30]))
def test_a_cell_with_several_phases_can_be_run_again(tmp_path, killed_at):
    def cell(**options):
        run = small.run(**options)
        run.freeze()
        run.fit(steps=6, progress=False)
        run.unfreeze()
        run.set(learning_rate=1, rate_scale=0.01)
        run.fit(steps=24, progress=False)
        return run

    def kill(moment):
        raise SystemError

    with pytest.raises(SystemError):
        cell(directory=tmp_path, callbacks=nk.every(killed_at, kill))
    again, straight = cell(directory=tmp_path), cell()
    small.assert_same_weights(again, straight)
    assert (again.steps_done, again.edits) == (30, straight.edits)
    again = small.run(directory=tmp_path)
    again.rewind(8)
    again.fit(steps=2, progress=False)
    assert again.steps_done == 10


def test_a_refused_run_leaves_the_one_in_its_directory_training(tmp_path):
    with small.run(directory=tmp_path) as run:
        run.start()
        with pytest.raises(ValueError, match="holds a different run"):
            small.run(seed=1, directory=tmp_path)
        assert run.state == "running"


def test_saving_copes_with_images_that_moved_or_changed_meanwhile(photos, tmp_path):
    run = from_folder(photos)
    moved = photos.rename(tmp_path / "moved")
    run.save(tmp_path / "a")
    moved.rename(photos)
    assert nk.Run.load(tmp_path / "a").steps_done == 0
    time.sleep(0.02)
    Image.fromarray(small.pictures(1, seed=9)[0]).save(
        photos / run._view.recipe.data.images.names[0]
    )
    with pytest.warns(UserWarning, match="written to since they were read"):
        run.save(tmp_path / "a")


def test_a_run_keeps_its_own_data_settings_and_sees_changed_arrays(tmp_path):
    data = small.crops()
    run, straight = small.run(data=data), small.run()
    data.batch_size, data.augment, data.steps_per_epoch = 1, False, 99
    for each in run, straight:
        each.step(12)
    small.assert_same_weights(run, straight)
    arrays = nk.Arrays(np.zeros((4, 8, 8, 3)), batch_size=2)
    small.run(data=arrays, directory=tmp_path).step(1)
    arrays.x[0] = 1
    with pytest.raises(ValueError, match="data's x changed"):
        small.run(data=arrays, directory=tmp_path)
