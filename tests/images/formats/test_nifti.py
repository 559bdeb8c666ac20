"""NIfTI files that nibabel wrote are read as it reads them, and results open in it."""

import gzip
import io
import itertools
import sys
import tracemalloc
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

import nbkit as nk
from nbkit.batches import manifest
from nbkit.images import origins
from nbkit.images.formats import gzipped
from nbkit.images.formats.series import Decoding
from nbkit.run.run import view_of
from tests.support.files import counts, enlarging, identity, linear, untrained

pytestmark = pytest.mark.usefixtures("in_tmp_path")
SCAN = counts(18, 20, 17, dtype="i2")
AFFINE = nib.affines.from_matvec(
    nib.eulerangles.euler2mat(0.1, 0.2, -0.1) @ np.diag([-0.5, 0.75, 2]), [30, -20, 10]
)


def save(path, values, affine=AFFINE, kind=nib.Nifti1Image, scale=None, order="<"):
    image = kind(values, affine, kind.header_class(endianness=order), dtype=values.dtype)
    image.header.set_xyzt_units("mm", "sec")
    if scale:
        image.header.set_slope_inter(*scale)
    Path(path).parent.mkdir(exist_ok=True)
    image.to_filename(path)
    return nib.load(path)


def stored(images):
    """Return the images as nibabel orders them: channels, X, Y, and then the rest."""
    return np.stack([images.stored_pixels(i) for i in range(len(images))]).T


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize("kind", [nib.Nifti1Image, nib.Nifti2Image])
@pytest.mark.parametrize(("dtype", "order"), [("u2", ">"), ("i2", "<"), ("f4", ">")])
def test_a_scan_comes_back_with_its_header(name, kind, dtype, order):
    image = kind(SCAN.astype(dtype), AFFINE, kind.header_class(endianness=order), dtype=dtype)
    image.header.set_xyzt_units("mm")
    image.set_qform(AFFINE, "scanner")
    image.set_sform(AFFINE * [[1], [1], [2], [1]], "mni")
    image.header["pixdim"][1:4] = 0.5, 0.75, 2
    image.header["descrip"] = b"T1"
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"a note"))
    image.to_filename(name)
    images = nk.get_images(name, "auto")
    np.testing.assert_array_equal(stored(images)[0], SCAN)
    assert (images.voxel_size(0), len(images.volumes())) == ((2, 0.75, 0.5, "mm"), 1)
    assert identity().restore(name, "out").written == [name]
    before, after = nib.load(name), nib.load(f"out/{name}")
    assert after.header == before.header
    assert after.header.extensions == before.header.extensions != []
    np.testing.assert_allclose(after.get_fdata(), SCAN, rtol=1e-6)


@pytest.mark.parametrize(
    ("shape", "axes", "pages"),
    [
        ((6, 7), "YX", 1),
        ((6, 7, 1), "ZYX", 1),
        ((6, 7, 3, 1), "ZYX", 3),
        ((6, 7, 3, 4), "TZYX", 12),
        ((6, 7, 3, 1, 2), "CZYX", 3),
        ((6, 7, 3, 4, 2), "CTZYX", 12),
    ],
)
def test_every_number_of_dimensions_comes_back(shape, axes, pages):
    values = counts(*shape)
    save("a.nii", values)
    images = nk.get_images("a.nii", "auto")
    assert (images.page_of(images.entries[0]).stack.axes, len(images)) == (axes, pages)
    expected = np.moveaxis(values.reshape(6, 7, pages, -1, order="F"), 3, 0)
    np.testing.assert_array_equal(stored(images), expected)
    identity(len(expected)).restore("a.nii", "out")
    np.testing.assert_array_equal(nib.load("out/a.nii").dataobj, values, strict=True)


def test_a_fourth_dimension_may_be_channels():
    values = counts(6, 7, 5, 2)
    save("a.nii", values)
    linear([[0, 1]]).restore("a.nii", "one", axes="CZYX")
    linear([[0, 1], [1, 0], [0, 1]] * 2).restore("a.nii", "six", axes="CZYX")
    np.testing.assert_array_equal(nib.load("one/a.nii").dataobj, values[..., 1])
    np.testing.assert_array_equal(nib.load("six/a.nii").dataobj, values[..., [1, 0, 1] * 2])
    np.testing.assert_allclose(nib.load("six/a.nii").affine, AFFINE, atol=1e-6)


def test_rgb_is_colour():
    values = counts(6, 7, 2, 3, low=0, high=256, dtype="u1")
    save("a.nii.gz", values.view([(name, "u1") for name in "RGB"])[..., 0])
    np.testing.assert_array_equal(stored(nk.get_images("a.nii.gz")), np.moveaxis(values, 3, 0))
    linear(np.eye(3)[::-1]).restore("a.nii.gz", "out")
    np.testing.assert_array_equal(nib.load("out/a.nii.gz").dataobj[...]["B"], values[..., 0])


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize(("gain", "dtype"), [(1, "int16"), (20, "float32")])
def test_scaling_is_applied_and_kept_without_clipping(name, gain, dtype):
    values = save(name, SCAN, scale=(0.25, -1024)).get_fdata()
    np.testing.assert_array_equal(stored(nk.get_images(name, "L"))[0], values)
    identity(gain=gain).restore(name, "out")
    result = nib.load(f"out/{name}")
    assert (result.dataobj.slope, result.dataobj.inter) == (0.25, -1024)
    assert result.get_data_dtype() == dtype
    np.testing.assert_allclose(result.get_fdata(), gain * values, rtol=1e-6)


def test_labels_and_probabilities_are_not_scaled():
    save("a.nii", SCAN, scale=(0.25, -1024))
    save("mask.nii", (SCAN % 3).astype("u1"))
    pairs = nk.get_pairs("a.nii", "mask.nii", "auto", target_mode="labels")
    model = untrained(pairs, nk.Conv(3, 1), "cross_entropy").model
    model.restore("a.nii", "labels")
    model.restore("a.nii", "shares", probabilities=True)
    labels, shares = nib.load("labels/a.nii"), nib.load("shares/a.nii")
    assert (labels.get_data_dtype(), labels.header.get_intent()[0]) == ("u1", "label")
    assert shares.shape == (*SCAN.shape, 3)
    np.testing.assert_array_equal(labels.dataobj.get_unscaled(), labels.get_fdata())
    np.testing.assert_array_equal(labels.get_fdata(), shares.get_fdata().argmax(axis=3))


@pytest.mark.parametrize("dtype", ["u1", "i2"])
def test_a_mask_that_nibabel_scaled_into_integers_has_whole_numbers(dtype):
    mask = SCAN % 4 * 1.0 + (SCAN % 4 == 3) * 4
    nib.Nifti1Image(mask, AFFINE, dtype=dtype).to_filename("a.nii")
    assert (nib.load("a.nii").get_fdata() != mask).any()
    np.testing.assert_array_equal(stored(nk.get_images("a.nii", "labels"))[0], mask)


@pytest.mark.parametrize("axes", [None, "YZX"])
@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("crops", [False, True])
def test_each_voxel_of_a_resized_result_lies_where_its_values_came_from(axes, rank, crops):
    image = nib.Nifti1Image(SCAN, AFFINE)
    image.set_qform(AFFINE, "scanner")
    image.to_filename("a.nii")
    side = 3 if crops else 1
    model = nk.Sequential(nk.Conv(1, side, padding=0), nk.Upsample(2)).build((*[8] * rank, 1))
    weight = np.pad(np.ones([1] * rank), side // 2)[None, None]
    model.load_state_dict({"0.weight": weight, "0.bias": np.zeros(1)})
    model.restore("a.nii", "out", axes=axes)
    result = nib.load("out/a.nii")
    np.testing.assert_allclose(result.get_qform(), result.get_sform(), atol=1e-4)
    to_source = np.linalg.inv(AFFINE) @ result.affine
    places = nib.affines.apply_affine(to_source, np.indices(result.shape).T)
    assert np.abs(places - np.rint(places)).max() == pytest.approx(0.25, abs=1e-4)
    np.testing.assert_array_equal(result.dataobj, SCAN[*np.rint(places).astype(int).T])


def test_a_side_too_long_for_the_first_version_gets_the_second():
    save("a.nii", counts(20_000, 2))
    enlarging().restore("a.nii", "out")
    result = nib.load("out/a.nii")
    assert (type(result), result.shape) == (nib.Nifti2Image, (40_000, 4))
    np.testing.assert_array_equal(result.dataobj[::2, ::2], counts(20_000, 2))


def test_some_slices_of_a_scan_claim_no_place():
    save("a.nii", SCAN)
    identity().restore(nk.get_images("a.nii", "L")[4:9], "out")
    result = nib.load("out/a.nii")
    np.testing.assert_array_equal(result.dataobj, SCAN[..., 4:9])
    assert result.header["sform_code"] == result.header["qform_code"] == 0


def test_a_mask_in_any_orientation_pairs_voxel_for_voxel():
    values = counts(4, 5, 6)
    scan = save("a.nii", values)
    signs = itertools.product([1, -1], repeat=3)
    for order, flips in itertools.product(itertools.permutations(range(3)), signs):
        scan.as_reoriented(np.array([order, flips]).T).to_filename("mask.nii.gz")
        pairs = nk.get_pairs("a.nii", "mask.nii.gz", "L")
        np.testing.assert_array_equal(stored(pairs.targets)[0], values)
        assert pairs.targets.voxel_size(0) == pairs.voxel_size(0)


def test_a_run_keeps_the_orientation_of_its_masks():
    for name in "ab":
        turned = save(f"x/{name}_0000.nii.gz", SCAN).as_reoriented([[2, -1], [0, 1], [1, -1]])
        save(f"y/{name}.nii", np.asarray(turned.dataobj), turned.affine)
    by_position = nk.get_images("x", "L").with_targets(nk.get_images("y", "L"))
    for pairs in nk.get_pairs("x", "y", "L"), by_position:
        untrained(pairs).save("run.nbkit")
        targets = view_of(nk.Run.load("run.nbkit")).recipe.data.images.targets
        np.testing.assert_array_equal(stored(targets), stored(pairs))
        assert manifest.content_of(targets) == manifest.content_of(pairs.targets)
    with pytest.raises(ValueError, match=r"a\.nii has another orientation .* Pair the whole"):
        nk.get_images("x", "L")[:5].with_targets(nk.get_images("y", "L")[:5])


def test_affines_that_do_not_cover_the_same_space_are_not_passed_over():
    save("a.nii", SCAN)
    shifted = AFFINE @ nib.affines.from_matvec(np.eye(3), [0, 3, 0])
    for affine, doubt in (shifted, "puts it elsewhere"), (np.eye(4), "one of the two is a default"):
        save("b.nii", SCAN, affine)
        with pytest.warns(UserWarning, match=rf"b\.nii has .*{doubt}"):
            pairs = nk.get_pairs("a.nii", "b.nii", "L")
        np.testing.assert_array_equal(stored(pairs.targets)[0], SCAN)
    save("b.nii", SCAN, AFFINE @ np.diag([1, -1, 1, 1]))
    with pytest.raises(ValueError, match=r"b\.nii has another orientation .*resample_from_to"):
        nk.get_pairs("a.nii", "b.nii", "L")


def test_a_compressed_scan_is_unpacked_once_and_never_held(monkeypatch):
    monkeypatch.setattr(gzipped, "LEAST_SPACING", 2**16)
    values = counts(256, 256, 64, high=200)
    save("a.nii.gz", values)
    data, asked = Path("a.nii.gz").read_bytes(), []

    class Counted(io.BytesIO):
        def read(self, size):
            asked.append(len(part := super().read(size)))
            return part

    monkeypatch.setattr(origins.Bytes, "open", lambda self: Counted(data))
    images = nk.get_images(data, "L")
    origin, pages = images.entries[0].origin, images.pages_of(images.entries[0])
    assert sum(asked) < len(data) / 20
    tracemalloc.start()
    images.stored_pixels(30)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < values.nbytes / 2
    for z in 60, 5, 44:
        asked.clear()
        box = origin.box(pages[z : z + 2], (slice(9, 30), slice(200, 256)), Decoding.ON_WHITE)
        np.testing.assert_array_equal(box[..., 0], values[200:, 9:30, z : z + 2].T)
        assert 0 < sum(asked) < len(data) / 3


def test_gzip_of_several_members_is_read_and_results_have_no_time_stamp():
    save("a.nii", SCAN)
    plain = Path("a.nii").read_bytes()
    Path("b.nii.gz").write_bytes(gzip.compress(plain[:5000]) + gzip.compress(plain[5000:]))
    identity().restore("b.nii.gz", "out")
    result = Path("out/b.nii.gz").read_bytes()
    assert (gzip.decompress(result), result[3:8]) == (plain, bytes(5))


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_cut_empty_and_foreign_files_get_a_plain_message(name):
    save(name, SCAN)
    whole = Path(name).read_bytes()
    for content, reason in [
        (whole[:-100], "it is cut short"),
        (whole[:30], "it is damaged"),
        (b"", "it is cut short"),
        (gzip.compress(bytes(2000)), "not in a format that nbkit reads"),
    ]:
        Path(name).write_bytes(content)
        with pytest.raises(ValueError, match=reason):
            nk.get_images(name, "L")


def test_one_wrong_bit_in_a_compressed_scan_is_noticed():
    save("a.nii.gz", SCAN)
    data = bytearray(Path("a.nii.gz").read_bytes())
    data[-50] ^= 1
    with pytest.raises(ValueError, match=r"it is (damaged|cut short)"):
        nk.get_images(data, "L")[0]


@pytest.mark.parametrize("kept", [0, 8])
def test_zeros_in_the_place_of_a_compressed_scans_end_are_noticed(kept):
    save("a.nii.gz", counts(40, 40, 20, low=0, high=8, dtype="u1"))
    whole = Path("a.nii.gz").read_bytes()
    for share in 0.5, 0.7, 0.9:
        start, stop = int(share * len(whole)), len(whole) - kept
        with pytest.raises(ValueError, match=r"it is (damaged|cut short)"):
            nk.get_images(whole[:start] + bytes(stop - start) + whole[stop:], "L")[19]


def test_bytes_after_the_voxels_of_a_compressed_scan_are_passed_over():
    save("a.nii", SCAN)
    padded = gzip.compress(Path("a.nii").read_bytes() + bytes(100))
    np.testing.assert_array_equal(stored(nk.get_images(padded, "L"))[0], SCAN)


def test_masks_with_fewer_axes_get_the_axes_to_pass():
    save("scans/a.nii", np.stack([SCAN] * 4, axis=3))
    save("masks/a.nii", SCAN)
    with pytest.raises(ValueError, match=r"axes TZYX .* but its target .*pass axes='CZYX'"):
        nk.get_pairs("scans", "masks", "auto")
    assert nk.get_pairs("scans", "masks", "auto", axes="CZYX")[0].shape[2] == 4


def test_what_is_not_read_is_named(monkeypatch):
    save("data/a.nii", SCAN)
    save("data/complex.nii", SCAN.astype("c8"))
    save("data/surface.nii", counts(100, 1, 1))
    nib.Nifti1Pair(SCAN, AFFINE).to_filename("data/pair.img")
    with pytest.warns(UserWarning, match="Left out 4"):
        skipped = nk.get_images("data", "L").skipped
    assert "export it as one NIfTI file" in skipped["pair.img"]
    assert "complex" in skipped["complex.nii"]
    assert "no image" in skipped["surface.nii"]
    monkeypatch.setitem(sys.modules, "nibabel", None)
    with pytest.raises(ValueError, match=r"NIfTI needs an extra: pip install '\.\[formats\]'"):
        nk.get_images("data/a.nii")
