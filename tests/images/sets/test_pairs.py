"""Finding partners by name, and masks as targets."""

import numpy as np
import pytest
from PIL import Image

import nbkit as nk
from nbkit.images.sets.names import split_part
from nbkit.run.control import commands
from tests.support.files import counts, identity, write

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def folders(inputs, targets):
    for folder, names in ("x", inputs), ("y", targets):
        for name in names:
            write(f"{folder}/{name}.png", counts(16, 16, high=256, dtype="u1"))


@pytest.mark.parametrize(
    ("inputs", "targets"),
    [
        (["0001x2", "0002x2"], ["0001", "0002"]),
        (["babyx2", "birdx2"], ["baby", "bird"]),
        (["1", "10", "11"], ["1_mask", "10_mask", "11_mask"]),
        (["a", "a b"], ["a_gt", "a b_gt"]),
        (["cat"], ["cat_mask"]),
        (["img_1", "img_2"], ["mask_1", "mask_2"]),
        (["21_training", "22_training"], ["21_manual1", "22_manual1"]),
        (["day 1/a", "day 2/a"], ["day 1/gt_a", "day 2/gt_a"]),
        (["noisy_1", "noisy_2"], ["1_clean", "2_clean"]),
        (["v1.0", "v1.1"], ["v1.0.mask", "v1.1.mask"]),
    ],
)
def test_a_constant_prefix_or_suffix_is_passed_over(inputs, targets):
    folders(inputs, targets)
    pairs = nk.get_pairs("x", "y", "L")
    expected = {f"{x}.png": f"{y}.png" for x, y in zip(inputs, targets, strict=True)}
    assert dict(zip(pairs.names, pairs.targets.names, strict=True)) == expected


@pytest.mark.parametrize(
    ("inputs", "targets", "message"),
    [
        (["img1", "img2"], ["img11", "img12"], r"no target for img1\.png"),
        (["1", "2"], ["10", "20"], r"no target for 1\.png"),
        (["img_1"], ["img_2"], r"no target for img_1\.png"),
        (["cat"], ["hat"], r"no target for cat\.png"),
        (["a", "b", "c"], ["a_mask", "c_mask"], r"no target for b\.png\. .*key="),
    ],
)
def test_names_that_only_look_alike_do_not_match(inputs, targets, message):
    folders(inputs, targets)
    with pytest.raises(ValueError, match=message):
        nk.get_pairs("x", "y", "L")


def test_a_key_pairs_files_and_then_their_pages_and_goes_into_a_script():
    stacks = {name: counts(2, 16, 16, high=65536, seed=int(name)) for name in "12"}
    for (name, stack), other in zip(stacks.items(), "zy", strict=True):
        write(f"x/{name} at {name}0 ms.tif", stack), write(f"y/{other}-{name}.tif", 65535 - stack)
    pairs = nk.get_pairs("x", "y", "L", key=lambda name: name.strip("zy-")[0])
    np.testing.assert_allclose(list(pairs), 1 - np.array(list(pairs.targets)), atol=1e-6)
    scope = {}
    exec(nk.Run(nk.Conv(1, 1), nk.Crops(pairs, 8, 2), nk.Adam()).to_script(), scope)
    assert scope["data"].images.targets.names == pairs.targets.names
    with pytest.raises(ValueError, match="have the same key"):
        nk.get_pairs("x", "y", "L", key=len)
    with pytest.raises(TypeError, match="key must be a function"):
        nk.get_pairs("x", "y", key="stem")


def test_two_stacks_that_are_named_outright_are_partners():
    write("raw.npy", counts(6, 16, 16)), write("clean.npy", counts(6, 16, 16))
    assert nk.get_pairs("raw.npy", "clean.npy", "L", axes="ZYX").targets.names[5] == "clean.npy[5]"


def test_pairing_by_position_warns_only_if_the_names_disagree():
    folders("abc", ["a_gt", "b_gt", "c_gt"])
    inputs, targets = nk.get_images("x", "L"), nk.get_images("y", "L")
    nk.Crops(inputs, 8, 2, targets=targets), nk.Crops(inputs, 8, 2, targets=list(targets))
    for pair in lambda x, y: nk.Crops(x, 8, 2, targets=y), nk.ImageSet.with_targets:
        with pytest.warns(UserWarning, match=r"gives a\.png the target c_gt\.png.*get_pairs"):
            pair(inputs, targets[::-1])
        with pytest.warns(UserWarning, match="get_pairs"):
            pair(inputs[:2], targets[1:])


MASK = counts(2, 16, 16) > 2000
FORMS = {
    "bits.png": MASK,
    "ones.png": MASK.astype("u1"),
    "white.png": MASK * np.uint8(255),
    "deep.png": MASK.astype("u2"),
    "deep white.tif": MASK * np.uint16(255),
    "bits.tif": MASK,
    "signed.tif": MASK.astype("i4"),
    "float.tif": MASK * np.float32(255),
    "bool.npy": MASK,
}


@pytest.mark.parametrize("normalize", [None, True, "percentile", (0, 4000)])
@pytest.mark.parametrize("mode", ["L", "labels"])
def test_masks_mean_the_same_in_every_form_also_mixed_in_one_set(mode, normalize):
    images = nk.get_images(list(counts(2, 16, 16, high=256, dtype="u1")), "L")
    options = {"size": 16, "batch_size": 8, "normalize": normalize}
    expected = nk.Crops(images, targets=list(MASK.astype("f")), **options).batch(0)[1]
    assert set(np.unique(expected)) == {0, 1}
    for name, masks in FORMS.items():
        files = [write(f"y/{name}", masks[0]), write("z/a.png", FORMS["white.png"][1])]
        targets = nk.get_images(files, mode)
        y = nk.Crops(images, targets=targets, **options).batch(0)[1]
        np.testing.assert_array_equal(y, expected, name)


def test_masks_in_arrays_mean_the_same():
    for masks in FORMS.values():
        data = nk.Arrays(counts(2, 16, 16), masks, batch_size=2, shuffle=False, normalize=True)
        np.testing.assert_array_equal(data.batch(0)[1][..., 0], MASK)
        held_out = nk.Arrays(counts(2, 16, 16), FORMS["ones.png"], batch_size=2, shuffle=False)
        np.testing.assert_array_equal(data.applied_to(held_out, "").batch(0)[1][..., 0], MASK)


def test_a_masks_background_may_be_declared_as_no_data():
    write("x/a.tif", counts(16, 16, high=65536))
    write("y/a.tif", MASK[0].astype("u1"), extratags=[(42113, "s", 0, "0", False)])
    y = nk.Crops(nk.get_pairs("x", "y", "L"), 16, 1, augment=False).batch(0)[1]
    np.testing.assert_array_equal(y[0, ..., 0], MASK[0])


def test_metrics_panels_and_predict_all_get_probabilities():
    logits = np.float32(counts(16, 16, low=-50, high=50, dtype="i2") / 100)
    pairs = nk.get_images([logits], "L").with_targets(nk.get_images([logits > 0], "L"))
    options = {"validation": pairs, "metrics": {"most": lambda output, target: output.max()}}
    run = nk.Run(identity(), nk.Crops(pairs, 16, 2), nk.Adam(0), loss="bce", **options)
    with pytest.warns(UserWarning, match="rate is zero"):
        run.fit(1, progress=False)
    expected = 1 / (1 + np.exp(-logits))
    np.testing.assert_allclose(run.predict(logits)[..., 0], expected, rtol=1e-6)
    np.testing.assert_allclose(
        run._view.driver.call(commands.GetPreview(1)).outputs[0, ..., 0], expected, 1e-6
    )
    scores = run.evaluate()
    assert [scores[key] for key in ("accuracy", "iou", "most")] == pytest.approx(
        [1, 1, expected.max()]
    )
    assert run.history["validation/most"][-1] == pytest.approx(expected.max())
    np.testing.assert_array_equal(run.model(logits[..., None])[..., 0], logits)


def test_stacks_whose_axes_are_in_another_order_are_refused():
    stack = counts(2, 5, 16, 16)
    write("x/a.tif", stack, metadata={"axes": "TZYX"})
    write("y/a.tif", stack.swapaxes(0, 1), metadata={"axes": "ZTYX"})
    with pytest.raises(ValueError, match=r"a\.tif has the axes TZYX.*target has ZTYX"):
        nk.get_pairs("x", "y", "L")


def test_targets_that_are_nearly_masks_are_pointed_out():
    images = nk.get_images(list(counts(130, 16, 16, high=256, dtype="u1")), "L")
    red = MASK[0, ..., None] * np.uint8([128, 0, 0])
    with pytest.warns(UserWarning, match="one colour on black.*target_mode='labels'"):
        nk.Crops(images[:1], 8, 2, targets=[red])


@pytest.mark.parametrize("ending", ["png", "bmp", "webp", "pgm"])
def test_a_folder_that_is_named_after_a_microscopes_file_is_a_folder(tmp_path, ending):
    for side, suffix in ("in", ""), ("out", "_mask"):
        (folder := tmp_path / side / "day 1.lif").mkdir(parents=True)
        for number, name in enumerate("ab"):
            kind = "png" if suffix else ending
            Image.new("L", (8, 8), 200 * number).save(folder / f"{name}{suffix}.{kind}")
    pairs = nk.get_pairs(tmp_path / "in", tmp_path / "out")
    assert pairs.targets.names == ["day 1.lif/a_mask.png", "day 1.lif/b_mask.png"]
    assert split_part(pairs.names[0]) == (f"day 1.lif/a.{ending}", "")
