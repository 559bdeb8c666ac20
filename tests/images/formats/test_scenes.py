"""CZI, ND2 and LIF. The files in tests/files/czi are from Zeiss's writer, the rest from ours."""

import gc
import io
import multiprocessing
import sys
import threading
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cloudpickle
import czifile
import liffile
import nd2
import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

import nbkit as nk
from nbkit.images import formats, origins
from nbkit.images.formats.microscopes import scenes
from nbkit.images.formats.series import Decoding, FormatError
from tests.files.czi import make
from tests.support import microscopes as m
from tests.support.files import counts

pytestmark = pytest.mark.usefixtures("in_tmp_path")
STACK = counts(3, 4, 2, 10, 13)
"""TZCYX."""
RGB = counts(10, 13, 3, low=0, high=256, dtype=np.uint8)
PLANE, NAMES, SIZE = STACK[0, 0, 0], ("DAPI", "GFP"), (2.0, 0.25, 0.25, "µm")
STEPS = {"T": 1.5, "Z": 2, "Y": 0.25, "X": 0.25}
FRAMES = np.moveaxis(STACK, 2, -1)[..., None]
"""TZYXCS."""


def series(data):
    return {one.name: one for one in origins.Bytes(data).series}


def arrays(data):
    """Each series' array, or the reason why it has none."""
    return {n: s.refusal or s.read(io.BytesIO(data), ()) for n, s in series(data).items()}


def assert_holds(data, expected):
    found = arrays(data)
    assert list(found) == list(expected)
    for name, wanted in expected.items():
        if isinstance(wanted, str):
            assert wanted in found[name]
        else:
            assert_array_equal(found[name], wanted, strict=True)


def saved(name, data):
    Path(name).write_bytes(data)
    return name


def czi_stack(compression="raw", first=slice(None)):
    blocks = m.planes(STACK, "TZC", compression=compression)[first]
    return m.czi(blocks, NAMES, microns=SIZE[:3], stamps=[7, 8.5, 10], bits=12)


def nd2_stack(**options):
    stamps = 5 + 1500 * np.arange(3)[:, None] + 20 * np.arange(4)
    return m.nd2(FRAMES, "TZ", NAMES, microns=(2.0, 0.25), stamps=stamps, bits=12, **options)


def lif_stack(order="TZCYX", **options):
    array = STACK.transpose(["TZCYX".index(axis) for axis in order])
    return m.lif(m.leica_image("Series 1", array, order, STEPS, NAMES, bits=12, **options))


def mosaic(compression, step=(8, 11), count=(3, 3)):
    """A CZI of tiles that may overlap, listed from the top one down, and what it shows."""
    tiles = counts(*count, 10, 13)
    whole = np.zeros([(n - 1) * s + side for n, s, side in zip(count, step, (10, 13), strict=True)])
    blocks = []
    for number, (row, column) in enumerate(list(np.ndindex(count))[1:]):  # One is not scanned.
        top, left = row * step[0], column * step[1]
        whole[top : top + 10, left : left + 13] = tiles[row, column]
        blocks.append(m.block(tiles[row, column], compression, Y=top - 900, X=left + 40, M=number))
    return blocks[::-1], whole.astype(np.uint16)


STACKS = {
    **{f"czi {kind}": czi_stack(kind) for kind in m.COMPRESSIONS},
    "nd2": nd2_stack(),
    "nd2 lossless": nd2_stack(compression=0),
    **{f"lif {order}": lif_stack(order) for order in ("TZCYX", "TCZYX", "ZTYCX", "CTZXY")},
    "lof": m.lof(m.leica_image("a", STACK, "TZCYX", STEPS, NAMES, bits=12)),
}


def test_each_formats_library_finds_the_same_pixels_in_the_files_of_our_writers():
    for kind in "raw", "jpeg xr":
        found = czifile.imread(io.BytesIO(czi_stack(kind)))
        assert_array_equal(np.squeeze(found), STACK.swapaxes(0, 1))
        assert_array_equal(np.squeeze(czifile.imread(io.BytesIO(m.czi([m.block(RGB, kind)])))), RGB)
    for kind in "nd2", "nd2 lossless":
        assert_array_equal(nd2.imread(saved("a.nd2", STACKS[kind])), STACK)
    assert_array_equal(nd2.imread(saved("a.nd2", m.legacy_nd2(STACK[0], NAMES, 2.0))), STACK[0])
    for kind in "lif TZCYX", "lof":
        assert_array_equal(liffile.imread(saved("a.lif", STACKS[kind])), STACK)
    coloured = m.lif(m.leica_image("a", RGB, "YXS"))
    assert_array_equal(liffile.imread(saved("a.lif", coloured)), RGB)


@pytest.mark.parametrize("kind", STACKS)
def test_a_stack_has_its_axes_names_and_calibration_and_gives_any_box(kind):
    (found,) = series(STACKS[kind]).values()
    assert (found.axes, found.shape, found.dtype) == ("TZCYX", STACK.shape, np.uint16)
    assert (found.channel_names(), found.voxel_size()) == (NAMES, SIZE)
    file, rng = io.BytesIO(STACKS[kind]), np.random.default_rng(0)
    fields = {"TimeIncrement": 1.5, "TimeIncrementUnit": "s", "SignificantBits": 12}
    assert found.metadata(file).fields == fields
    for _ in range(15):
        box = tuple(slice(*sorted(rng.choice(n + 1, 2, replace=False))) for n in STACK.shape)
        assert_array_equal(found.read_box(file, box), STACK[box], strict=True)
        with Path(saved("a", STACKS[kind])).open("rb") as on_disk:
            assert_array_equal(found.read_box(on_disk, box), STACK[box], strict=True)
    images = nk.get_images(saved("no ending", STACKS[kind]), "native", strict=True)
    assert_array_equal(np.rint(images[7] * 65535), np.moveaxis(STACK[1, 3], 0, 2))


@pytest.mark.parametrize("compression", make.COMPRESSIONS)
def test_files_from_zeisss_own_writer(compression):
    data = Path(make.__file__).with_name(f"{compression}.czi").read_bytes()
    stitched = np.hstack([make.COLOURS[:, :15], make.COLOURS]).astype(np.uint8)
    deep = make.COLOURS.astype(np.uint16)
    assert_holds(data, {"scene 1": make.STACK, "scene 2": stitched, "scene 3": deep})
    first = series(data)["scene 1"]
    assert (first.axes, first.channel_names(), first.voxel_size()) == ("TZCYX", NAMES, SIZE)


COLOURED = {
    **{f"czi {kind}": m.czi([m.block(RGB, kind)]) for kind in m.COMPRESSIONS},
    "czi with a fourth sample": m.czi([m.block(np.dstack([RGB, 0 * RGB[..., 0]]))]),
    "nd2": m.nd2(RGB[:, :, None], ""),
    "nd2 lossless": m.nd2(RGB[:, :, None], "", compression=0),
    "lif": m.lif(m.leica_image("a", RGB, "YXS")),
    "lif padded": m.lif(m.leica_image("a", RGB, "YXS", padding=3)),
}


@pytest.mark.parametrize("kind", COLOURED)
def test_colours_come_as_red_green_and_blue(kind):
    for source in COLOURED[kind], saved("a", COLOURED[kind]):
        assert_array_equal(np.rint(nk.get_images(source, strict=True)[0] * 255), RGB)
    (found,) = series(COLOURED[kind]).values()
    red = found.read_box(io.BytesIO(COLOURED[kind]), (slice(1, 4), slice(2, 9), slice(0, 1)))
    assert_array_equal(red, RGB[1:4, 2:9, :1])


def test_jpeg_xr_that_declares_blue_first_as_zens_does():
    pixel_format = bytes.fromhex("24c3dd6f034efe4bb1853d77768dc9")
    before, after = COLOURED["czi jpeg xr"].split(pixel_format + b"\x0d")
    assert_holds(before + pixel_format + b"\x0c" + after, {"": RGB})


def test_a_colour_camera_with_several_filters_gives_a_picture_for_each():
    both = np.stack([RGB, RGB[::-1]])
    assert_holds(m.czi(m.planes(both, "C")), {"": both})
    assert_holds(m.nd2(np.moveaxis(both, 0, 2)[:, :12], ""), {"": both[:, :, :12]})
    assert_holds(m.lif(m.leica_image("a", both, "CYXS")), {"a": both})


def test_floats_keep_their_values():
    floats = (PLANE / 7 - 100).astype(np.float32)
    assert_holds(m.czi([m.block(floats, "zstd")]), {"": floats})
    assert_holds(m.nd2(floats[..., None, None], ""), {"": floats})
    half = floats.astype(np.float16)
    assert_holds(m.lif(m.leica_image("a", half, "YX")), {"a": half.astype(np.float32)})


def test_an_nd2_in_jpeg_2000():
    data = m.legacy_nd2(STACK[0], NAMES, 2.0)
    assert_holds(data, {"": STACK[0]})
    assert (series(data)[""].channel_names(), series(data)[""].voxel_size()) == (NAMES, SIZE)


def test_what_is_not_calibrated_has_no_voxel_size():
    in_metres = m.leica_image("a", PLANE, "YX", {"Y": 1e6, "X": 1e6})
    name, xml, *rest = m.leica_image("a", PLANE, "YX", STEPS)
    lifs = m.lif(in_metres), m.lif((name, xml.replace('Unit="m"', 'Unit="in"'), *rest))
    for data in m.czi([m.block(PLANE)]), m.nd2(FRAMES, "TZ", microns=(2.0, 0.0)), *lifs:
        assert [one.voxel_size() for one in series(data).values()] == [None]


def test_a_long_nd2_has_its_time_step():
    data = m.nd2(np.ones((250, 2, 2, 1, 1), np.uint16), "T", stamps=40 * np.arange(250))
    assert series(data)[""].metadata(None).fields["TimeIncrement"] == 0.04


def test_a_time_lapse_with_two_intervals_has_no_time_step():
    assert scenes.usual_step(np.array([0, 1.0, 2.01, np.nan, 2.99])) == pytest.approx(1)
    assert scenes.usual_step(np.array([0, 1, 2, 3, 63, 123, 183.0])) is None


@pytest.mark.parametrize("compression", ["raw", "zstd, by byte", "jpeg xr"])
@pytest.mark.parametrize("step", [(8, 11), (10, 13)])
def test_a_mosaic_is_stitched_at_its_full_size(compression, step):
    blocks, whole = mosaic(compression, step)
    covers = dict(zip("YX", whole.shape, strict=True))
    blocks += [m.block(PLANE, covers=covers, pyramid=mark, Y=-900, X=40) for mark in (2, 0)]
    data = m.czi(blocks)
    assert_holds(data, {"": whole})
    origin, rng = origins.Bytes(data), np.random.default_rng(0)
    assert origin.series[0].chunks == (step if step == (10, 13) else None)
    for _ in range(20):
        window = tuple(slice(*sorted(rng.choice(n + 1, 2, replace=False))) for n in whole.shape)
        found = origin.box(origin.pages(None, True), window, Decoding.ON_WHITE)
        assert_array_equal(found[0, ..., 0], whole[window])


def test_the_masked_pixels_of_a_tile_hide_nothing():
    top = m.block(PLANE, "zstd", masked=True, X=5, M=1)
    assert_holds(m.czi([top]), {"": PLANE})
    with pytest.raises(FormatError, match="overlapping tiles have masks"):
        arrays(m.czi([m.block(PLANE, M=0), top]))


def test_tiles_that_are_not_placed_come_by_name():
    tiles = {f"tile {n + 1}": STACK[n, 0] for n in range(3)}
    assert_holds(m.czi(m.planes(STACK[:, 0], "MC")), tiles)
    in_lif = m.lif(m.leica_image("Scan", STACK[:, 0], "MCYX"))
    assert_holds(in_lif, {f"Scan/{name}": tile for name, tile in tiles.items()})


def test_the_scenes_of_a_czi_are_named_by_their_wells():
    xml = """
        <Scene Index="0" Name="P1"><Shape Name="B2"/></Scene>
        <Scene Index="1" Name="P1"><ArrayName>B3</ArrayName></Scene>
        <Scene Index="2" Name="B4"><Shape Name="B4"/></Scene>
    """
    blocks = [m.block(STACK[0, n, 0], S=n, X=1000 * n) for n in range(4)]
    names = "B2/P1", "B3/P1", "B4", "scene 4"
    assert_holds(m.czi(blocks[::-1], scenes=xml), dict(zip(names, STACK[0, :, 0], strict=True)))


@pytest.mark.parametrize("loops", ["TP", "PT"])
def test_the_positions_of_an_nd2_come_by_name(loops):
    frames = FRAMES if loops == "TP" else FRAMES.swapaxes(0, 1)
    data = m.nd2(frames, loops, positions=["A1", "", "A1", "µ"])
    names = "A1", "position 2", "A1 (2)", "µ"
    assert_holds(data, dict(zip(names, STACK.swapaxes(0, 1), strict=True)))


def test_every_series_of_a_lif_can_be_named_whatever_it_is_called():
    given = ["a", "a", "a (2)", "GFP/RFP", "../up", "", "b[3]", "new\nline*", "/e\u0301/"]
    names = ["a", "a (3)", "a (2)", "GFP/RFP", "_/up", "scene 6", "b(3)", "new line*", "é", "dir/a"]
    images = [m.leica_image(name, PLANE + n, "YX") for n, name in enumerate([*given, "a"])]
    data = m.lif(*images[:-1], ("dir", "", b"", images[-1:]))
    assert_holds(data, {name: PLANE + n for n, name in enumerate(names)})
    saved("a.lif", data)
    assert list(nk.get_images("a.lif", strict=True).names) == [f"a.lif/{name}" for name in names]
    for number, name in enumerate(names):
        (image,) = nk.get_images(f"a.lif/{name}", "native")
        assert_array_equal(np.rint(image[..., 0] * 65535), PLANE + number)


def test_previews_and_what_is_made_of_flim_are_read_only_by_name():
    maps = [m.leica_image("Intensity", PLANE + 1, "YX")]
    flim = "FLIM", '<SingleMoleculeDetection IsImage="true"/>', b"photons", maps
    images = [m.leica_image(name, PLANE, "YX") for name in ("Preview002", "a", "b")]
    saved("a.lif", m.lif(*images, flim))
    with pytest.warns(UserWarning, match=r"a.lif/FLIM.*photon counts of FLIM"):
        assert list(nk.get_images("a.lif").names) == ["a.lif/a", "a.lif/b"]
    assert len(nk.get_images(["a.lif/Preview002", "a.lif/FLIM/Intensity"], strict=True)) == 2


def test_other_axes_divide_a_scene():
    views = {f"view {v + 1}/phase {h + 1}": STACK[v, h] for v, h in np.ndindex(3, 4)}
    assert_holds(m.czi(m.planes(STACK, "VHC")), views)
    assert_holds(m.nd2(FRAMES, "UZ"), {f"loop {n + 1}": STACK[n] for n in range(3)})
    turned = m.lif(m.leica_image("a", STACK, "AZCYX"))
    assert_holds(turned, {f"a/rotation {n + 1}": STACK[n] for n in range(3)})


def test_the_bands_of_a_spectrum_are_channels_if_there_are_no_others():
    data = m.lif(m.leica_image("a", STACK[:, :, 0], "LZYX", {"L": 0.01}))
    assert_holds(data, {"a": STACK[:, :, 0].swapaxes(0, 1)})
    assert series(data)["a"].channel_names() == ("500 nm", "510 nm", "520 nm")
    data = m.lif(m.leica_image("a", STACK[:, 0], "LCYX", {"L": 0.01}))
    assert_holds(data, {f"a/{500 + 10 * n} nm": STACK[n, 0] for n in range(3)})


def test_a_scanned_line_is_an_image():
    section = m.lif(m.leica_image("a", STACK[:, :, 0, 0], "TZX", STEPS))
    assert_holds(section, {"a": STACK[:, :, 0, 0]})
    assert series(section)["a"].axes == "TYX"
    assert series(section)["a"].voxel_size() == (None, 2, 0.25, "µm")
    parts = [m.block(PLANE[t : t + 5, None], kind, {"T": 5}, T=t) for t, kind in [(0, 0), (5, 5)]]
    in_time = m.czi(parts, microns=SIZE[:3], stamps=range(10))
    assert_holds(in_time, {"": PLANE})
    assert series(in_time)[""].voxel_size() is None


def test_channels_that_were_recorded_differently_are_series_of_their_own():
    blocks = m.planes(STACK, "TZC") + m.planes(STACK[:, 0, 0], "T", Z=2, C=2)
    blocks += [m.block(PLANE.astype("u1"), T=t, Z=z, C=3) for t in (0, 2) for z in (1, 3)]
    data = m.czi(blocks, [*NAMES, "Bright"], microns=SIZE[:3], stamps=[0, 1, 2], bits=12)
    rare = np.broadcast_to(PLANE.astype("u1"), (2, 2, 10, 13))
    assert_holds(data, {"DAPI + GFP": STACK, "Bright": STACK[:, 0, 0], "channel 4": rare})
    found = series(data)["channel 4"]
    fields = found.metadata(None).fields
    assert (found.voxel_size().z, fields["TimeIncrement"], fields["SignificantBits"]) == (4, 2, 8)


def test_super_resolution_keeps_its_pixels():
    blocks = [m.block(PLANE[:5, :5], C=0), m.block(PLANE[:, :10], covers={"Y": 5, "X": 5}, C=1)]
    data = m.czi(blocks, ["wide", "PALM"], microns=SIZE[:3])
    assert_holds(data, {"wide": PLANE[:5, :5], "PALM": PLANE[:, :10]})
    assert series(data)["PALM"].voxel_size() == (None, 0.125, 0.125, "µm")


CONFOCAL = """<ATLConfocalSettingDefinition>
    <Spectro>
        <MultiBand Channel="1" DyeName="Leica/{}"/><MultiBand Channel="2" DyeName="no"/>
    </Spectro>
    <DetectorList>
        <Detector Channel="1" IsActive="1" Name="HyD 1"/><Detector Channel="2" IsActive="0"/>
        <Detector Channel="100" IsActive="{}" Name="PMT Trans"/>
    </DetectorList>
</ATLConfocalSettingDefinition>"""
IN_TURN = f"""{CONFOCAL.format("no", 1)}<LDM_Block_Sequential><LDM_Block_Sequential_List>
    {CONFOCAL.format("DAPI", 0)}{CONFOCAL.format("Cy5", 0)}
</LDM_Block_Sequential_List></LDM_Block_Sequential>"""
CAMERA = """<ATLCameraSettingDefinition><WideFieldChannelConfigurator>
    <WideFieldChannelInfo UserDefName="" ContrastingMethodName="FLUO" FluoCubeName="L5"/>
    <WideFieldChannelInfo UserDefName="" ContrastingMethodName="TL-PH" FluoCubeName="EMP"/>
</WideFieldChannelConfigurator></ATLCameraSettingDefinition>"""


@pytest.mark.parametrize(
    ("setting", "names"),
    [
        (CONFOCAL.format("DAPI", 1), ("DAPI", "PMT Trans")),
        (CONFOCAL.format("DAPI", 0), ()),
        (IN_TURN, ("DAPI", "Cy5")),
        (CAMERA, ("L5", "TL-PH")),
    ],
    ids=["at once", "too few", "in turn", "camera"],
)
def test_a_lifs_channels_are_named_by_its_hardware_if_that_fits(setting, names):
    extra = f'<Attachment Name="HardwareSetting">{setting}</Attachment>'
    data = m.lif(m.leica_image("a", STACK[0, 0], "CYX", extra=extra))
    assert series(data)["a"].channel_names() == names


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.czi", czi_stack(first=slice(18))),
        ("a.nd2", nd2_stack(frames=range(9))),
        ("a.lif/Series 1", lif_stack(nbytes=18 * PLANE.nbytes + 5)),
    ],
    ids=["czi", "nd2", "lif"],
)
def test_of_a_stopped_acquisition_the_complete_time_points_are_read(name, data):
    file = saved(name.partition("/")[0], data)
    with pytest.warns(
        UserWarning, match="stopped early, with 1[68] of its 24 planes.*time point 2"
    ):
        images = nk.get_images(file, "native")
    assert list(images.skipped) == [f"{name}/incomplete"]
    assert_array_equal(np.rint(np.array(list(images)) * 65535), FRAMES[:2].reshape(8, 10, 13, 2))
    assert len(nk.get_images(f"{name}/complete", "native", strict=True)) == 8


def test_no_missing_plane_is_filled():
    stopped = m.nd2(FRAMES, "TP", frames=range(10))
    expected = {f"position {n + 1}": STACK[:, n] for n in range(2)}
    for n in 2, 3:
        expected[f"position {n + 1}/complete"] = STACK[:2, n]
        expected[f"position {n + 1}/incomplete"] = "4 of its 6 planes"
    assert_holds(stopped, expected)
    slices = [m.block(STACK[0, z, 0], Z=z) for z in (0, 1, 3)]
    assert_holds(m.czi(slices), {"complete": STACK[0, :2, 0], "incomplete": "up to slice 2"})
    tiles = [m.block(PLANE, T=t, M=n, X=13 * n) for t, n in [(0, 0), (0, 1), (1, 0)]]
    assert_holds(m.czi(tiles), {"complete": np.tile(PLANE, 2), "incomplete": "1 of its 2"})


@pytest.mark.parametrize("mapped_bytes", [0, 10**6])
@pytest.mark.parametrize("compression", [0, 2])
def test_an_nd2s_lost_frame_is_told_from_a_black_one(mapped_bytes, compression, monkeypatch):
    monkeypatch.setattr(formats.nd2, "MAPPED_BYTES", mapped_bytes)
    black = np.zeros((3, 10, 13, 1, 1), np.uint16)
    path = Path(saved("a.nd2", m.nd2(black, "T", frames=[0, 2], compression=compression)))
    origin = origins.File(path)
    first, lost, last = origin.pages(None, True)
    assert not any(origin.pixels(page, Decoding.ON_WHITE).any() for page in (first, last))
    with pytest.raises(FormatError, match="its frame 2 was not recorded"):
        origin.pixels(lost, Decoding.ON_WHITE)


def test_a_cut_lif_gives_the_series_that_are_whole():
    data = m.lif(*(m.leica_image(name, PLANE, "YX") for name in "abc"))
    assert_holds(data[: -PLANE.nbytes - 100], {"a": PLANE, "b": "cut short", "c": "cut short"})


REFUSED = {
    "stopped early, with 4 of its 24": nd2_stack(frames=range(2)),
    "lossy compression": nd2_stack(compression=1),
    "kind of experiment": m.nd2(FRAMES, "T?"),
    "12 frames, but its experiment describes 3": m.nd2(FRAMES, "P"),
    "pixel type Gray64ComplexFloat": m.czi([m.block(PLANE.astype(np.complex64))]),
    "12 frames, but its experiment describes 4": m.nd2(FRAMES, "TT"),
    "mix of colours and channels": m.nd2(np.stack([RGB, RGB], 2), ""),
    "compression JPEG": m.czi([m.block(PLANE, 1)]),
    "compression LZW": m.czi([m.block(PLANE, 2)]),
    "padded rows": m.lif(m.leica_image("a", STACK[0, :, 0], "ZYX", padding=3)),
    "kind of channels or rows": lif_stack(padding=3),
    "within its first plane": m.lif(m.leica_image("a", PLANE, "YX", nbytes=100)),
    "compression 100": m.czi([m.block(PLANE, 100)]),
    "blocks of the axes": m.czi([m.block(PLANE, W=0)]),
    "several files": m.czi([m.block(PLANE), m.block(PLANE, part=1, Z=1)]),
    "not saved to the end": m.czi([m.block(PLANE)], pending=1),
    "damaged": m.czi([m.block(PLANE, covers={"T": 2}, T=7)]).replace(
        b"\7\0\0\0\2\0\0\0", b"\7\0\0\0\2\0\7\0", 1
    ),
    "it is empty": m.lif(m.leica_image("a", STACK[:0], "TZCYX")),
    "holds no image": m.lif(),
    "kind of channels": m.lif(m.leica_image("a", PLANE.astype("u8"), "YX")),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_is_not_read_is_refused_by_name(reason):
    with pytest.raises(ValueError, match=f"(?s)odd.*{reason}"):
        nk.get_images(saved("odd", REFUSED[reason]))


@pytest.mark.parametrize("kind", ["czi raw", "nd2", "lif TZCYX", "lof"])
def test_cut_empty_and_foreign_files_are_named(kind):
    data, ending = STACKS[kind], kind[:3]
    saved(f"whole.{ending}", data)
    for length in 0, 20, 300, len(data) // 2, len(data) - 1:
        saved(f"{length}.{ending}", data[:length])
    saved(f"foreign.{ending}", b"Not an image.")
    with pytest.warns(UserWarning, match="cut short"):
        images = nk.get_images(".", "native")
    reasons = dict(images.skipped)
    assert "not in a format" in reasons.pop(f"foreign.{ending}")
    assert list(reasons.values()) == ["it is cut short"] * 5
    assert len(images) == 12


@pytest.mark.filterwarnings("ignore:unknown segment type")
@pytest.mark.parametrize("kind", ["czi raw", "czi zstd, by byte", "nd2 lossless", "lif TZCYX"])
def test_damage_gives_plain_words(kind):
    rng, refused = np.random.default_rng(0), 0
    for _ in range(40):
        data = np.frombuffer(STACKS[kind], np.uint8).copy()
        data[rng.choice(np.flatnonzero(data[:20_000]), 2)] = rng.integers(0, 256, 2)
        origin = origins.Bytes(data.tobytes())
        try:
            if not any(one.refusal for one in origin.series):
                origin.box(origin.pages(None, True)[:1], (slice(9), slice(9)), Decoding.ON_WHITE)
        except FormatError:
            refused += 1
    assert 0 < refused < 40


def test_the_files_that_a_lif_names_are_not_opened_and_its_side_files_are_passed_over():
    image = m.leica_image("a", PLANE, "YX")
    Path("set").mkdir()
    saved("other.lif", m.lif(m.leica_image("other", PLANE, "YX")))
    saved("set/a.lif", m.lif(image, references='<Reference File="../other.lif"/>'))
    saved("set/a.lifext", m.lif(image, root="LMSDataContainerEnhancedHeader"))
    saved("set/b.lif", m.lif(image))
    with pytest.warns(UserWarning, match="a.lif.*refers to other files"):
        images = nk.get_images("set")
    assert (list(images.names), list(images.skipped)) == (["b.lif"], ["a.lif"])


@pytest.mark.parametrize(
    ("kind", "module"), [("czi raw", "czifile"), ("nd2", "nd2"), ("lof", "liffile")]
)
def test_without_its_library_a_file_is_named_with_the_extra(kind, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ValueError, match=r"pip install '\.\[formats\]'"):
        nk.get_images(saved("a", STACKS[kind]))


@pytest.mark.parametrize("kind", ["czi zstd", "nd2", "nd2 lossless", "lif TZCYX"])
def test_threads_copies_and_zips_read_the_same_and_no_file_stays_open(kind, monkeypatch):
    monkeypatch.setattr(formats.nd2, "MAPPED_BYTES", 0)
    name, expected = saved(f"a.{kind[:3]}", STACKS[kind]), FRAMES.reshape(12, 10, 13, 2)
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write(name)
    gc.disable()
    try:
        images = nk.get_images(name, "native")
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(images.__getitem__, range(12)))
        assert Path(name).resolve() not in [Path(f.path) for f in psutil.Process().open_files()]
    finally:
        gc.enable()
    for each in (
        found,
        cloudpickle.loads(cloudpickle.dumps(images)),
        nk.get_images("a.zip", "native"),
    ):
        assert_array_equal(np.rint(np.array(list(each)) * 65535), expected)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("kind", ["czi zstd", "nd2 lossless", "lif TZCYX"])
def test_a_fork_reads_while_a_thread_of_its_parent_does(kind):
    inside, done, whole = threading.Event(), threading.Event(), [slice(0, n) for n in STACK.shape]

    class Slow(io.BytesIO):
        def seek(self, offset, whence=0):
            if whence == 0:
                inside.set()
                done.wait()
            return super().seek(offset, whence)

    def read(kind_of_file):
        assert_array_equal(found.read_box(kind_of_file(STACKS[kind]), tuple(whole)), STACK)

    (found,) = series(STACKS[kind]).values()
    child = multiprocessing.get_context("fork").Process(target=read, args=[io.BytesIO], daemon=True)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read, Slow)
        inside.wait(60)
        child.start()
        done.set()
        reading.result()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize("kind", ["czi", "nd2", "lif"])
def test_a_box_of_a_large_plane_takes_little_memory(kind, monkeypatch):
    monkeypatch.setattr(formats.nd2, "MAPPED_BYTES", 10**6)
    plane, box = counts(400, 4000), (slice(50, 150), slice(2000, 2100))
    tiles = (m.block(plane[:, x : x + 100], X=x, M=x) for x in range(0, 4000, 90))
    write = {
        "czi": lambda: m.czi(list(tiles)),
        "nd2": lambda: m.nd2(plane[..., None, None], ""),
        "lif": lambda: m.lif(m.leica_image("a", plane, "YX")),
    }
    origin = origins.File(Path(saved("a", write[kind]())))
    pages = origin.pages(None, True)
    tracemalloc.start()
    try:
        assert_array_equal(origin.box(pages, box, Decoding.ON_WHITE)[0, ..., 0], plane[box])
        assert tracemalloc.get_traced_memory()[1] < plane.nbytes / 5
    finally:
        tracemalloc.stop()


def test_a_slide_is_read_in_little_memory():
    corners = [m.block(RGB, "jpeg xr", Y=at, X=at, M=at) for at in (0, 49_990)]
    origin, window = origins.Bytes(m.czi(corners)), (slice(49_900, 50_000), slice(49_903, 50_003))
    tracemalloc.start()
    try:
        found = origin.box(origin.pages(None, False), window, Decoding.ON_WHITE)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
    assert_array_equal(found[0], np.pad(RGB, [(90, 0), (87, 0), (0, 0)]))
