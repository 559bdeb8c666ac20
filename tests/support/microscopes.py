"""Minimal writers of CZI, ND2 and LIF. `test_scenes.py` checks them with each format's library."""

import io
import itertools
import struct
import zlib
from xml.sax.saxutils import quoteattr

import imagecodecs
import numpy as np

PIXEL_TYPES = {"u1": 0, "u2": 1, "f4": 2, "3u1": 3, "3u2": 4, "4u1": 9, "c8": 10}
COMPRESSIONS = {"raw": 0, "jpeg xr": 4, "zstd": 5, "zstd, by byte": 6}
MASK = bytes.fromhex("67eae3cbfc5b2b49a16aece378031448")


def block(pixels, compression="raw", covers=None, pyramid=0, masked=False, part=0, **start):
    """A CZI block of grey or RGB pixels. `covers` has its sizes, where they are not the array's."""
    samples = pixels.shape[2] if pixels.ndim == 3 and not covers else 1
    bgr = np.dstack([pixels[..., 2::-1], pixels[..., 3:]]) if samples > 1 else pixels
    data, code = bgr.tobytes(), COMPRESSIONS.get(compression, compression)
    if code in (4, 5):
        data = imagecodecs.jpegxr_encode(pixels) if code == 4 else imagecodecs.zstd_encode(data)
    elif code == 6:
        data = np.frombuffer(data, "u1").reshape(-1, pixels.itemsize).T.tobytes()
        data = bytes([3, 1, pixels.itemsize == 2]) + imagecodecs.zstd_encode(data)
    stored = dict(zip("YX", pixels.shape[:2] if samples > 1 else pixels.shape[-2:], strict=True))
    sizes, start = stored | (covers or {}), {"X": 0, "Y": 0, "C": 0} | start
    axes = b"".join(
        struct.pack("<4siifi", a.encode(), at, sizes.get(a, 1), 0, stored.get(a, sizes.get(a, 1)))
        for a, at in start.items()
    )
    kind = PIXEL_TYPES[f"{samples}" * (samples > 1) + pixels.dtype.str[1:]]

    def entry(at):
        return struct.pack("<2siqiiB5xi", b"DV", kind, at, part, code, pyramid, len(start)) + axes

    return entry, data, MASK * masked


def planes(array, axes, **options):
    """A CZI block for each plane of an array, whose leading axes have these letters."""
    places = np.ndindex(array.shape[: len(axes)])
    return [block(array[at], **dict(zip(axes, at, strict=True)), **options) for at in places]


def czi(blocks, channels=(), scenes="", microns=(), stamps=None, bits=None, pending=0):
    """A CZI whose blocks come last. `scenes` is XML, and `microns` are along Z, Y and X."""

    def segment(name, content):
        return struct.pack("<16sqq", name, len(content), len(content)) + content

    names = "".join(f"<Channel Name={quoteattr(name)}/>" for name in channels)
    pairs = zip("ZYX", microns, strict=False)
    sides = "".join(f'<Distance Id="{a}"><Value>{n / 1e6}</Value></Distance>' for a, n in pairs)
    xml = (
        f"<ImageDocument><Metadata><Scaling><Items>{sides}</Items></Scaling><Information><Image>"
        f"<ComponentBitCount>{bits or ''}</ComponentBitCount><Dimensions>"
        f"<Channels>{names}</Channels><S><Scenes>{scenes}</Scenes></S></Dimensions></Image>"
        "</Information></Metadata></ImageDocument>"
    ).encode()
    body = segment(b"ZISRAWMETADATA", struct.pack("<i252x", len(xml)) + xml)
    attachments = {(b"Label", b"JPG"): imagecodecs.jpeg_encode(np.zeros((8, 8, 3), "u1"))}
    if stamps is not None:
        attachments[b"TimeStamps", b"CZTIMS"] = struct.pack(
            f"<4xi{len(stamps)}d", len(stamps), *stamps
        )
    listed = struct.pack("<i252x", len(attachments))
    for (name, kind), data in attachments.items():
        entry = struct.pack("<2s10xq20x8s80s", b"A1", 544 + len(body), kind, name)
        body += segment(b"ZISRAWATTACH", struct.pack("<i12x240s", len(data), entry) + data)
        listed += entry
    attachments_at, body = 544 + len(body), body + segment(b"ZISRAWATTDIR", listed)
    at = 544 + len(body) + 160 + sum(len(entry(0)) for entry, _, _ in blocks)
    directory, stored = [struct.pack("<i124x", len(blocks))], []
    for entry, data, attached in blocks:
        sizes = struct.pack("<iiq", 0, len(attached), len(data))
        stored.append(
            segment(b"ZISRAWSUBBLOCK", sizes + entry(at).ljust(240, b"\0") + data + attached)
        )
        directory.append(entry(at))
        at += len(stored[-1])
    header = struct.pack("<i48xqqiq432x", 1, 544 + len(body), 544, pending, attachments_at)
    directory = segment(b"ZISRAWDIRECTORY", b"".join(directory))
    return b"".join([segment(b"ZISRAWFILE", header), body, directory, *stored])


def _variant(name, value):
    """The binary form of ND2's descriptions. A list is a level whose items have no names."""
    label = f"{name}\0".encode("utf-16-le")
    if isinstance(value, dict | list):
        pairs = value.items() if isinstance(value, dict) else zip(itertools.repeat(""), value)
        items = b"".join(_variant(*pair) for pair in pairs)
        content = struct.pack("<IQ", len(value), 14 + len(label) + len(items)) + items
        code, content = 11, content + bytes(8 * len(value))
    elif isinstance(value, str):
        code, content = 8, f"{value}\0".encode("utf-16-le")
    else:
        code, form = {bool: (1, "<?"), int: (2, "<i"), float: (6, "<d")}[type(value)]
        content = struct.pack(form, value)
    return bytes([code, len(label) // 2]) + label + content


def _loop(axis, count, positions, spacing):
    points = [{"dPosName": name} for name in [*positions, *[""] * count][:count]]
    kind, parameters = {
        "T": (1, {"dStart": 0.0, "dPeriod": 0.0, "dDuration": 0.0}),
        "P": (2, {"Points": points}),
        "Z": (4, {"dZStep": spacing}),
        "U": (7, {}),
        "?": (3, {}),
    }[axis]
    return {"eType": kind, "uLoopPars": {"uiCount": count} | parameters}


def nd2(array, loops, channels=(), positions=(), microns=(0.0, 0.0), frames=None, **options):
    """An ND2 of an array with the axes `loops` and then YXCS, with only the `frames` listed."""
    *counts, height, width, count, samples = array.shape
    every = array[..., ::-1].reshape(-1, height, width * count * samples)
    frames = range(len(every)) if frames is None else frames
    row, compression = -(-every[0, 0].nbytes // 4) * 4, options.get("compression", 2)
    attributes = {"uiWidth": width, "uiHeight": height, "uiWidthBytes": row}
    attributes |= {"uiComp": count * samples, "uiSequenceCount": max(frames) + 1}
    attributes |= {"uiBpcInMemory": 8 * array.itemsize, "eCompression": compression}
    attributes["uiBpcSignificant"] = options.get("bits", 8 * array.itemsize)
    names = [*channels, *[""] * count][:count]
    plane = {"uiCompCount": samples, "pFluorescentProbe": {"m_sName": ""}}
    described = {f"a{n}": plane | {"sDescription": name} for n, name in enumerate(names)}
    picture = {"bCalibrated": bool(microns[1]), "dCalibration": microns[1]}
    picture["sPicturePlanes"] = {"uiCount": count, "sPlaneNew": described}
    chunks = {
        b"ImageAttributesLV!": _variant("SLxImageAttributes", attributes),
        b"ImageMetadataSeqLV|0!": _variant("SLxPictureMetadata", picture),
        b"CustomData|AcqTimesCache!": np.array(options.get("stamps", [0]), float).tobytes(),
    }
    experiment = {}
    for axis, length in reversed(list(zip(loops, counts, strict=False))):
        inner = {"ppNextLevelEx": [experiment]} if experiment else {}
        experiment = _loop(axis, length, positions, microns[0]) | inner
    if experiment:
        chunks[b"ImageMetadataLV!"] = _variant("SLxExperiment", experiment)
    for number in frames:
        data = b"".join(line.tobytes().ljust(row, b"\xff") for line in every[number])
        chunks[b"ImageDataSeq|%d!" % number] = bytes(8) + (
            data if compression else zlib.compress(data)
        )
    file, listed = io.BytesIO(), b""

    def put(name, content):
        at = file.tell()
        file.write(struct.pack("<IIQ", 0x0ABECEDA, len(name), len(content)) + name + content)
        return at

    put(b"ND2 FILE SIGNATURE CHUNK NAME01!", b"Ver3.0".ljust(64, b"\0"))
    for name, content in chunks.items():
        listed += name + struct.pack("<QQ", put(name.ljust(4072, b"\0"), content), len(content))
    end = b"ND2 CHUNK MAP SIGNATURE 0000001!" + struct.pack("<Q", file.tell())
    put(b"ND2 FILEMAP SIGNATURE NAME 0001!", listed + end)
    return file.getvalue()


def legacy_nd2(array, channels, spacing):
    """An ND2 in JPEG 2000, as NIS-Elements 2 saved it, of an array with the axes ZCYX."""

    def xml(name, value):
        if isinstance(value, dict):
            return f"<{name}>{''.join(xml(*pair) for pair in value.items())}</{name}>"
        kind = {int: "lx_int32", float: "double", str: "CLxStringW"}[type(value)]
        return f'<{name} runtype="{kind}" value="{value}"/>'

    depth, count, height, width = array.shape
    plane = {"uiColor": 0, "uiCompCount": 1}
    each = {f"_{n}": plane | {"sOpticalConfigName": name} for n, name in enumerate(channels)}
    picture = {"dCalibration": 0.25, "bCalibrated": 1}
    picture["sPicturePlanes"] = {"uiCount": count, "uiCompCount": count, "sPlane": each}
    stack = {"uiCount": depth, "dZHome": 0.0, "dZStep": spacing, "dZLow": 0.0, "dZHigh": 1.0}
    boxes = [
        (b"jP  ", b"\r\n\x87\n"),
        (b"jp2h", struct.pack(">I4siihBB", 22, b"ihdr", height, width, 1, 15, 7)),
        (b"VIMD", xml("a", picture).encode()),
        (b"AIM1", xml("a", {"eType": 4, "uLoopPars": stack}).encode()),
        *[(b"VCAL", b"<a/>")] * depth,
        *((b"LUNK", imagecodecs.jpeg2k_encode(one)) for one in array.reshape(-1, height, width)),
    ]
    body, listed = b"", struct.pack(">I", len(boxes))
    for name, content in boxes:
        listed += struct.pack("<4s4sQ", name, name, len(body))
        body += struct.pack(">I4s", 8 + len(content), name) + content
    return body + listed + b"LABORATORY IMAGING ND BOX MAP 00" + struct.pack("<Q", len(listed) + 40)


def leica_image(name, array, axes, steps=None, dyes=(), extra="", children=(), **options):
    """An image of a LIF, stored in the order of `axes`. S is stored as BGR, and C as channels."""
    numbers = {"X": 1, "Y": 2, "Z": 3, "T": 4, "L": 5, "A": 6, "M": 10}
    stored = np.ascontiguousarray(array[..., ::-1] if "S" in axes else array)
    if padding := options.get("padding"):
        rows = stored.reshape(*stored.shape[: axes.index("Y") + 1], -1)
        stored = np.pad(rows, [*[(0, 0)] * (rows.ndim - 1), (0, padding)], constant_values=255)
    inner = np.empty(array.shape[stored.ndim - 1 :], array.dtype).strides
    strides = dict(zip(axes, (*stored.strides[:-1], *inner), strict=True))
    sizes, described, channels = dict(zip(axes, array.shape, strict=True)), "", ""
    for axis in sorted(numbers.keys() & sizes.keys(), key=numbers.get):
        length = (steps or {}).get(axis, 0) * (sizes[axis] - 1) / (1 if axis == "T" else 1e6)
        described += (
            f'<DimensionDescription DimID="{numbers[axis]}" NumberOfElements="{sizes[axis]}" '
            f'Origin="{5e-7 if axis == "L" else 0}" Length="{length}" BitInc="0" '
            f'Unit="{"s" if axis == "T" else "m"}" BytesInc="{strides[axis]}"/>'
        )
    for c, s in np.ndindex(sizes.get("C", 1), sizes.get("S", 1)):
        dye = f"<Key>DyeName</Key><Value>Leica/{dyes[c]}</Value>" if dyes else ""
        channels += (
            f'<ChannelDescription DataType="{int(array.dtype.kind == "f")}" BitInc="0" Min="0" '
            f'ChannelTag="{3 - s if "S" in axes else 0}" NameOfMeasuredQuantity="" Max="1" Unit="" '
            f'Resolution="{options.get("bits", 8 * array.itemsize)}" LUTName="" IsLUTInverted="0" '
            f'BytesInc="{c * strides.get("C", 0) + s * array.itemsize}">'
            f"<ChannelProperty>{dye}</ChannelProperty></ChannelDescription>"
        )
    description = f"<Channels>{channels}</Channels><Dimensions>{described}</Dimensions>"
    data = f"<Image>{extra}<ImageDescription>{description}</ImageDescription></Image>"
    return name, data, stored.tobytes()[: options.get("nbytes")], children


def _text(text):
    data = text.encode("utf-16-le")
    return struct.pack("<IIBI", 0x70, len(data) + 5, 0x2A, len(data) // 2) + data


def lif(*elements, references="", root="LMSDataContainerHeader"):
    """A LIF of some `leica_image`s, or other tuples of a name, XML, bytes and children."""
    blocks = []

    def xml(name, data, content, children, more=""):
        key = f"MemBlock_{len(blocks)}"
        sizes = struct.pack("<IIBQBI", 0x70, 14 + 2 * len(key), 0x2A, len(content), 0x2A, len(key))
        blocks.append(sizes + key.encode("utf-16-le") + content)
        inner = "".join(xml(*child) for child in children)
        return (
            f'<Element Name={quoteattr(name)}><Data>{data}</Data><Memory Size="{len(content)}" '
            f'MemoryBlockID="{key}"/><Children>{inner}{more}</Children></Element>'
        )

    project = xml("Project", "<Experiment/>", b"", elements, references)
    return _text(f'<{root} Version="2">{project}</{root}>') + b"".join(blocks)


def lof(image):
    name, data, content, _ = image
    xml = f'<Element Name="{name}"><Data>{data}</Data></Element>'
    sizes = struct.pack("<BIBIBQ", 0x2A, 2, 0x2A, 0, 0x2A, len(content))
    described = _text(f'<LMSDataContainerHeader Version="2">{xml}</LMSDataContainerHeader>')
    return _text("LMS_Object_File") + sizes + content + described
