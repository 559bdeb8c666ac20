"""What a `Painter` answers, against `predict` and the labels' own reader."""

import errno
import time

import numpy as np
import pytest
import tifffile

import nbkit as nk
from nbkit.images.strokes import Stroke, paint
from nbkit.painting import Painter, overlay, prediction, sight
from nbkit.run import view_of
from tests.support import small
from tests.support.large import all_is_large, scene, tiled, watch_boxes  # noqa: F401
from tests.support.painter_client import Client

CLASSES = ["background", "cell", "debris"]


def tiny():
    halved = nk.Sequential(nk.MaxPool(2), nk.Conv(4, 3), nk.ReLU(), nk.Upsample(2))
    return nk.Sequential(nk.Conv(4, 3), nk.Residual(halved), nk.Conv(3, 3))


def new_run(images=None, targets=None, size=16, **options):
    images = [scene(seed=seed)[0] for seed in range(2)] if images is None else images
    images = nk.get_images(images, mode="auto")
    data = nk.Crops(images, size, 4, targets=targets, classes=[0, 1, 2], class_names=CLASSES)
    return nk.Run(tiny(), data, nk.Adam(0.02), loss="cross_entropy", **options)


def paused(*arguments, **options):
    (run := new_run(*arguments, **options)).pause()
    return run


def taught(run, name=0, steps=12):
    """Paints one pixel in 25 of the top left with the truth, and trains a little."""
    mask = scene()[1][:100:5, :100:5]
    run.label(name, [(int(v), 0.5, [(5 * y, 5 * x)]) for (y, x), v in np.ndenumerate(mask)])
    run.step(steps)
    return run


def actions(run):
    return [edit.action for edit in run.edits]


def assert_is_prediction(found, probabilities):
    assert len(np.unique(found)) > 1
    assert found.min() >= 0
    chosen = np.take_along_axis(probabilities, found[..., None], -1)[..., 0]
    np.testing.assert_allclose(chosen, probabilities.max(axis=-1), atol=1e-5)


# Pictures.


@pytest.mark.parametrize("sides", [(150, 200), (131, 107)])
def test_the_overlay_is_the_prediction_for_the_whole_image_at_any_zoom(monkeypatch, sides):
    monkeypatch.setitem(prediction.BLOCK, 2, (1, 64, 64))
    monkeypatch.setattr("nbkit.inference.predictor.GraphPredictor._core", lambda *_: 64)
    image = scene()[0][: sides[0], : sides[1]]
    run = taught(paused([image]))
    (client := Client(run)).settle()
    assert sum(tile["layer"] == "prediction" for tile in client.tiles.values()) > 4
    assert_is_prediction(whole := client.classes("prediction"), run.predict(image))
    client.show(level=2).settle()
    np.testing.assert_array_equal(
        client.classes("prediction")[:-1, :-1],
        whole[2::4, 2::4][: -(-sides[0] // 4) - 1, : -(-sides[1] // 4) - 1],
    )


def test_a_model_of_volumes_sees_the_neighbouring_slices(monkeypatch, tmp_path):
    monkeypatch.setitem(prediction.BLOCK, 3, (2, 64, 64))
    monkeypatch.setattr("nbkit.inference.predictor.GraphPredictor._core", lambda *_: 64)
    volume = scene((15,), (100, 102))[0] + np.arange(15, dtype=np.uint16)[:, None, None] % 4 * 500
    run = paused(tiled(tmp_path / "a.tif", volume), size=(4, 16, 16))
    taught(run, "a.tif[7]", 120)
    while run.steps_done < 2000 and run.predict(volume[..., None]).argmax(-1).mean() < 0.02:
        run.step(30)  # Until there is more than the background to compare.
    client = Client(run)
    assert [(s["name"], s["count"]) for s in client.setup["stacks"]] == [("a.tif", 15)]
    assert client.setup["start"] == [0, 7]
    expected = run.predict(volume[..., None])
    found = []
    for number in (numbers := [0, 4, 7, 14]):
        client.show(0, number).settle()
        found.append(client.classes("prediction"))
    assert_is_prediction(np.stack(found), expected[numbers])


@pytest.mark.usefixtures("all_is_large")
def test_of_large_data_only_what_is_in_view_is_read(monkeypatch, tmp_path):
    monkeypatch.setitem(prediction.BLOCK, 2, (1, 128, 128))
    image = np.tile(scene()[0], (8, 8))
    run = taught(paused(tiled(tmp_path / "a.tif", image)))
    client = Client(run)
    client.show(box=[0, 0, 10, 10]).settle()
    sizes = watch_boxes(monkeypatch)
    client.show(box=[520, 520, 600, 630]).settle()
    assert 0 < sum(sizes) < image.size / 8
    expected = run.predict(image[400:720, 400:720])[120:200, 120:230]
    assert_is_prediction(client.classes("prediction"), expected)


def test_nothing_is_predicted_for_a_run_at_rest_or_a_hidden_overlay(monkeypatch):
    calls, predict = [], prediction.BoxPredictor.probabilities
    monkeypatch.setattr(
        prediction.BoxPredictor, "probabilities", lambda *a: calls.append(a[2]) or predict(*a)
    )
    client = Client(run := taught(paused()))
    client.show(predicts=False).settle()
    assert calls == []
    client.show().settle()
    assert (client.poll()["tiles"], len(calls)) == ([], 1)
    run.step(1)
    assert len(calls) == 1
    client.settle()
    assert len(calls) == 2
    run.rewind(0)
    client.show().settle()
    assert client.status["model"] is None
    assert client.classes("prediction").max() == -1


def test_blocks_are_predicted_from_the_latest_stroke_outwards(monkeypatch):
    monkeypatch.setitem(prediction.BLOCK, 2, (1, 64, 64))
    monkeypatch.setattr("nbkit.inference.predictor.GraphPredictor._core", lambda *_: 64)
    calls, predict = [], prediction.BoxPredictor.probabilities
    monkeypatch.setattr(
        prediction.BoxPredictor, "probabilities", lambda *a: calls.append(a[2]) or predict(*a)
    )
    (client := Client(run := taught(paused()))).show(focus=[140, 70]).settle()
    assert [(rows.start, columns.start) for _, rows, columns in calls[:2]] == [(128, 64), (128, 0)]

    monkeypatch.setattr(overlay, "STROKE_SECONDS", 0)
    calls.clear()
    taught(run, steps=1).start(steps=10**6)
    client.show(focus=[10, 130])
    small.eventually(lambda: client.poll() and len(set(map(str, calls))) > 1)
    run.close()
    corners = dict.fromkeys((rows.start, columns.start) for _, rows, columns in calls)
    assert list(corners)[:2] == [(0, 128), (0, 64)]


def test_a_pretrained_model_predicts_before_its_first_step_and_a_new_one_does_not(tmp_path):
    image = scene()[0]
    data = view_of(first := taught(paused([image]))).recipe.data
    client = Client(nk.Run(first.model, data, nk.Adam(), loss="cross_entropy"))
    client.settle()
    assert_is_prediction(client.classes("prediction"), first.predict(image))
    assert "place" in client.do("next")
    (new := nk.preset("segment", [image], classes=CLASSES, seed=3)).save(tmp_path / "a.nbkit")
    for run in new, nk.Run.load(tmp_path / "a.nbkit", view_of(new).recipe.data):
        (client := Client(run)).settle()
        assert client.classes("prediction").max() == -1


def test_blocks_from_before_a_stroke_are_stale_until_they_are_predicted_again(monkeypatch):
    monkeypatch.setitem(prediction.BLOCK, 2, (1, 64, 64))
    monkeypatch.setattr("nbkit.inference.predictor.GraphPredictor._core", lambda *_: 64)
    (client := Client(run := taught(paused()))).settle()
    taught(run, steps=2)
    client.show(box=[0, 0, 64, 128]).settle()
    with monkeypatch.context() as patch:
        patch.setattr(overlay.Overlay, "_choose", lambda *_: None)
        client.show().poll()
    assert sorted(client.status["stale"])[:2] == [[0, 128, 64, 192], [0, 192, 64, 200]]
    assert len(client.status["stale"]) == 10
    assert "17% of the view has a recent prediction" in client.status["text"]
    client.settle()
    assert (client.status["stale"], "%" in client.status["text"]) == ([], False)


def test_predicting_leaves_three_quarters_of_the_time_to_training(monkeypatch):
    """The clock is made up: a block takes half a second, and the browser asks every tenth."""
    clock, spent, predict = [0.0], [], prediction.BoxPredictor.probabilities

    def slowly(*arguments):
        spent.append(0.5)
        clock[0] += 0.5
        return predict(*arguments)

    for module in overlay, sight:
        monkeypatch.setattr(module, "time", type("time", (), {"monotonic": lambda: clock[0]}))
    monkeypatch.setattr(prediction.BoxPredictor, "probabilities", slowly)
    client = Client(run := taught(paused([scene()[0][:100, :100]])))
    run.start(steps=10**6)
    while clock[0] < 20:
        client.poll()
        small.eventually(lambda: "nbkit-overlay" not in small.our_threads())
        clock[0] += 0.25
        time.sleep(0.005)
    run.close()
    assert 0.1 < sum(spent) / clock[0] < 0.33


def test_labels_are_masks_with_strokes_over_them_and_follow_the_run():
    images, masks = zip(*(scene(seed=seed) for seed in range(2)), strict=True)
    client = Client(run := paused(list(images), targets=list(masks)))
    client.show(1).settle()
    np.testing.assert_array_equal(client.classes("labels"), masks[1])
    strokes = [Stroke(2, 4, ((10, 10), (140, 190))), Stroke(None, 2.5, ((70, 20), (70, 180)))]
    client.send(*(client.stroke(*stroke) for stroke in strokes))
    paint(expected := masks[1].astype(int), strokes)
    client.settle()
    np.testing.assert_array_equal(client.classes("labels"), expected)
    run.step(1)
    run.label(1, [(1, 300, [(0, 0)])])
    client.settle()
    assert (client.classes("labels") == 1).all()
    run.rewind(0, keep_labels=False)
    client.settle()
    assert (client.classes("labels") != 1).any()


def test_a_thin_stroke_shows_from_afar_and_only_its_tile_is_sent():
    client = Client(paused([np.tile(scene()[0], (8, 6))])).show(level=2)
    client.settle()
    client.send(client.stroke(1, 0.5, [(4, 0), (4, 99)]))
    sent = []
    small.eventually(lambda: sent.extend(client.poll()["tiles"]) or sent)
    assert [tile["key"] for tile in sent] == ["labels/0/0/2/0/0"]
    assert np.argwhere(client.classes("labels") == 1).tolist() == [[1, x] for x in range(25)]


def test_contrast_spans_the_data_without_hot_pixels_and_gaps():
    image = np.tile(np.linspace(1000, 1100, 200, dtype=np.float32), (150, 1))
    image[3, 3], image[100:110, 100:110] = 60000, np.nan
    (client := Client(paused([image]))).settle()
    np.testing.assert_allclose(client.status["limits"], [1000, 1100], atol=1)
    np.testing.assert_allclose(client.layer("image")[0, :, 0], np.linspace(0, 255, 200), atol=2)
    assert client.layer("image")[105, 105].tolist() == [96, 96, 128]
    client.show(black=0.5, white=0.75, level=1).settle()
    expected = np.linspace(-510, 510, 100).clip(0, 255)
    np.testing.assert_allclose(client.layer("image")[20, :, 0], expected, atol=8)


def test_every_one_of_many_channels_is_drawn(tmp_path):
    planes = np.zeros((6, 40, 60), np.uint16)
    for channel, plane in enumerate(planes):
        plane[:, 10 * channel : 10 * channel + 10] = 10 ** (1 + channel / 2)
    tifffile.imwrite(tmp_path / "a.tif", planes, imagej=True, metadata={"axes": "CYX"})
    (client := Client(paused(tmp_path / "a.tif"))).settle()
    colours = client.layer("image")[0, 5::10]
    assert len(np.unique(colours, axis=0)) == 6
    assert colours.max(axis=1).min() > 64
    client.show(channel=4).settle()
    assert client.layer("image")[0, 5::10, 0].tolist() == [0, 0, 0, 0, 255, 0]
    assert client.status["limits"] == [0, 1000]


def test_channels_have_the_names_that_their_file_gives(tmp_path):
    planes = np.stack([scene(seed=seed)[0] for seed in range(3)])
    named = {"axes": "CYX", "Channel": {"Name": ["dapi", "actin", "gfp"]}}
    tifffile.imwrite(tmp_path / "a.ome.tif", planes, photometric="minisblack", metadata=named)
    tifffile.imwrite(tmp_path / "b.tif", planes, imagej=True, metadata={"axes": "CYX"})
    tifffile.imwrite(tmp_path / "c.tif", np.dstack(planes).astype(np.uint8), photometric="rgb")
    assert [Client(paused(file)).setup["channels"] for file in sorted(tmp_path.iterdir())] == [
        ["dapi", "actin", "gfp"],
        ["channel 0", "channel 1", "channel 2"],
        ["red", "green", "blue"],
    ]


def test_an_image_that_cannot_be_read_is_named_and_the_others_show(tmp_path):
    for seed in range(2):
        tiled(tmp_path / f"{seed}.tif", scene(seed=seed)[0])
    client = Client(run := paused(tmp_path))
    view_of(run).recipe.data.images.cache.clear()
    (tmp_path / "1.tif").write_bytes((tmp_path / "1.tif").read_bytes()[:2000])
    assert "1.tif cannot be read" in client.show(1).settle()["problem"]
    assert client.show(0).settle()["problem"] == ""


# Edits.


def test_edits_arrive_once_and_in_order_through_any_panel():
    client = Client(run := paused())
    first, second = (client.stroke(1, 2, [(5, 5)]) for _ in range(2))
    undo = client.edit("undo")
    assert client.send(second, after=first["id"]) == {"done": []}
    assert client.send(first) == {"done": [first["id"]]}
    for sender in client, Client(run):
        assert len(sender.send(first, second, undo)["done"]) == 3
    assert actions(run) == ["label", "label", "undo_label"]


@pytest.mark.parametrize("seed", [0, 1], ids=["the same run", "another run"])
def test_strokes_are_not_doubled_after_a_restart(tmp_path, seed):
    client = Client(run := paused(directory=tmp_path, seed=0))
    client.send(client.stroke(2, 2, [(5, 5)]), client.edit("undo"))
    client.poll()
    arrived, lost = client.stroke(1, 2, [(5, 5)]), client.stroke(0, 2, [(9, 9)])
    client.send(arrived)
    run.close()
    again = Client(run := paused(directory=tmp_path, seed=seed))
    assert again.key == client.key
    again.send(arrived, lost)
    assert [each.strokes[0].value for each in view_of(run).overrides.labels] == [1, 0]


def test_a_stroke_that_the_disk_refuses_is_reported_and_not_made_twice(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    client = Client(run := paused(directory=tmp_path))
    stroke = client.stroke(1, 2, [(5, 5)])
    with monkeypatch.context() as patch:
        patch.setattr(view_of(run), "keep_labels", refuse)
        assert "could not be saved" in client.send(stroke)["refused"]
    assert client.send(stroke) == {"done": [stroke["id"]]}
    assert actions(run) == ["label"]


def test_edits_for_another_run_or_a_closed_one_are_kept_by_the_browser():
    client, other = Client(run := paused()), Client(paused())
    other.key = client.key
    assert "no longer here" in other.send(other.stroke(1, 2, [(5, 5)]))["problem"]
    run.close()
    reply = client.send(client.stroke(1, 2, [(5, 5)]))
    assert reply["done"] == []
    assert "closed" in reply["problem"]


def test_edits_that_change_nothing_or_are_wrong_hold_up_no_other():
    client = Client(run := paused())
    edits = [client.edit("undo"), client.edit("redo"), client.stroke(1, 2, [(-9, -9)])]
    reply = client.send(*edits, client.stroke(7, 2, [(5, 5)]), client.stroke(1, 2, [(5, 5)]))
    assert len(reply["done"]) == 5
    assert "position in the classes" in reply["refused"]
    assert actions(run) == ["label"]


def test_the_first_stroke_starts_the_run_and_the_panel_says_what_it_does(monkeypatch):
    monkeypatch.setattr("nbkit.run.engine.label_rate.STEPS_TO_LEARN", 5)
    run = new_run()
    client = Client(run)
    assert "waits" in client.status["text"]
    assert "learnt nothing" in client.do("next")["note"]
    client.send(client.stroke(1, 2, [(5, 5)]))
    client.settle()
    assert ("rests" in client.status["text"], run.steps_done) == (True, 5)
    client.do("pause")
    client.send(client.stroke(0, 2, [(50, 50)]))
    client.settle()
    assert ("paused" in client.status["text"], run.steps_done) == (True, 5)
    client.do("resume")
    small.eventually(lambda: run.steps_done == 10)


def test_an_undo_or_a_redo_says_where_it_changed_the_labels():
    client = Client(paused()).show(1)
    assert "changed" not in client.send(client.stroke(1, 2, [(5, 9)]))
    for kind in "undo", "redo":
        changed = client.show(0).send(client.edit(kind))["changed"]
        assert changed == {"stack": 1, "slice": 0, "box": [3, 7, 8, 12]}
    assert "changed" not in client.send(client.edit("undo"), client.stroke(1, 2, [(5, 9)]))


@pytest.mark.parametrize("has_directory", [False, True])
def test_the_panel_says_when_no_file_has_the_strokes(has_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    client = Client(paused(directory="run" if has_directory else None))
    assert not client.status["unsaved"]
    client.send(client.stroke(1, 2, [(5, 5)]))
    assert client.poll()["status"]["unsaved"] != has_directory
    client.do("save")
    assert not client.poll()["status"]["unsaved"]


@pytest.mark.parametrize("source", ["masks", "masks of a paused run", "earlier strokes"])
def test_labels_from_before_the_panel_are_learnt_without_another_stroke(source, tmp_path):
    image, mask = scene()
    if source == "earlier strokes":
        taught(paused([image], directory=tmp_path, seed=1)).close()
    run = new_run([image], None if source == "earlier strokes" else [mask], directory=tmp_path)
    if is_paused := "paused" in source:
        run.pause()
    client = Client(run)
    assert "rests" not in client.status["text"]
    assert client.status["resume" if is_paused else "start"]
    client.poll({"id": "j", "kind": "resume"})
    small.eventually(lambda: run.steps_done > 0)
    run.close()


# Jobs.


def test_next_goes_to_new_unlabelled_places_where_the_model_is_unsure():
    images = [scene(seed=seed)[0] for seed in range(2)]
    client = Client(run := taught(paused(images)))
    places = [client.do("next")["place"] for _ in range(2)]
    assert places[0] != places[1]
    stack, _, y, x = places[0]
    margins = np.diff(np.sort(run.predict(images[stack]))[..., -2:])[..., 0]
    assert margins[y, x] < np.percentile(margins, 20)


def test_saving_writes_masks_and_replaces_no_file_of_another_origin(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "labels").mkdir()
    client = Client(paused())
    for value in 1, 2:
        client.send(client.stroke(value, 2, [(5, 5)]))
        assert str(tmp_path / "labels-2") in client.do("save")["note"]
        assert tifffile.imread(min((tmp_path / "labels-2").glob("*.tif")))[5, 5] == value
    assert not any((tmp_path / "labels").iterdir())


def test_a_run_without_classes_for_pixels_is_refused():
    assert not Painter.applies(small.run())
    with pytest.raises(ValueError, match=r'cannot be painted on.*nk\.preset\("segment"'):
        Painter(small.run())
