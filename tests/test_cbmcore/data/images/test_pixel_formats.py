"""Pixels agree with what pydicom and tifffile say that their files hold."""

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image
from pydicom.encaps import encapsulate
from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_voi_lut

from cbmcore import UserError
from cbmcore.data.images.decoding import Decoding, depth_of, window_of
from cbmcore.data.images.inputs import open_image

RAMP = np.arange(256).reshape(16, 16)
COLOURS = np.dstack([RAMP, RAMP.T, 255 - RAMP])


def shown(file, **settings):
    """As a dataset of this one file would show it."""
    decoding = Decoding(**settings)
    window = window_of([depth_of(file, file.read_bytes(), decoding)])
    return np.asarray(open_image(file, Decoding(window, **settings))).astype(float)


def stretched(values):
    return 255 * (values - values.min()) / np.ptp(values.astype(float))


def item(**tags):
    dataset = pydicom.Dataset()
    dataset.update(tags)
    return dataset


def scan_of(stored, kind="MONOCHROME2", bits=12, **tags):
    scan = item(SOPClassUID=pydicom.uid.CTImageStorage)
    scan.set_pixel_data(stored.astype(np.uint16 if bits > 8 else np.uint8), kind, bits)
    scan.update(tags)
    return scan


def saved(scan, folder):
    scan.save_as(folder / "scan.dcm", enforce_file_format=True)
    return folder / "scan.dcm"


def test_a_voi_lookup_table(tmp_path):
    table = item()
    table.add_new("LUTDescriptor", "US", [256, 1000, 12])
    table.add_new("LUTData", "US", (4095 * np.linspace(0, 1, 256) ** 3).astype(int).tolist())
    scan = scan_of(RAMP + 1000, VOILUTSequence=[table], WindowCenter=0, WindowWidth=10)
    np.testing.assert_allclose(shown(saved(scan, tmp_path))[..., 0], apply_voi_lut(scan.pixel_array, scan) / 16, atol=1)


def test_a_sigmoid_window(tmp_path):
    scan = scan_of(RAMP + 1000, WindowCenter=1100, WindowWidth=80, VOILUTFunction="SIGMOID")
    np.testing.assert_allclose(shown(saved(scan, tmp_path))[..., 0], apply_voi_lut(scan.pixel_array, scan) / 16, atol=1)


def test_the_rescale_and_window_of_an_enhanced_file(tmp_path):
    rescale, window = item(RescaleSlope=2, RescaleIntercept=-1000), item(WindowCenter=40, WindowWidth=400)
    group = item(PixelValueTransformationSequence=[rescale], FrameVOILUTSequence=[window])
    enhanced = scan_of(RAMP + 400, SharedFunctionalGroupsSequence=[group])
    plain = scan_of(RAMP + 400, RescaleSlope=2, RescaleIntercept=-1000, WindowCenter=40, WindowWidth=400)
    expected = stretched(apply_voi_lut(apply_modality_lut(plain.pixel_array, plain), plain))
    np.testing.assert_allclose(shown(saved(enhanced, tmp_path))[..., 0], expected, atol=1.5)


@pytest.mark.parametrize("scale", [1, 257])
def test_a_palette_of_16_bits(scale, tmp_path):
    scan = scan_of(RAMP, "PALETTE COLOR", 8)
    for colour, values in zip(("Red", "Green", "Blue"), scale * COLOURS.reshape(256, 3).T, strict=True):
        scan.add_new(f"{colour}PaletteColorLookupTableDescriptor", "US", [256, 0, 16])
        scan.add_new(f"{colour}PaletteColorLookupTableData", "OW", values.astype("<u2").tobytes())
    np.testing.assert_allclose(shown(saved(scan, tmp_path)), apply_color_lut(scan.pixel_array, scan) / scale, atol=1)
    tifffile.imwrite(tmp_path / "a.tif", RAMP.astype("u1"), colormap=(scale * COLOURS.reshape(256, 3).T).astype("u2"))
    np.testing.assert_allclose(shown(tmp_path / "a.tif"), COLOURS, atol=1)


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (
            pydicom.uid.JPEGLosslessSV1,
            lambda values: imagecodecs.jpeg8_encode(values, lossless=True, predictor=1, bitspersample=16),
        ),
        (pydicom.uid.JPEGLSLossless, imagecodecs.jpegls_encode),
    ],
)
def test_lossless_jpeg(syntax, encode, tmp_path):
    stored = (RAMP * 200).astype("u2")
    scan = scan_of(stored, bits=16)
    scan.PixelData = encapsulate([bytes(encode(stored))])
    scan.file_meta.TransferSyntaxUID = syntax
    np.testing.assert_allclose(shown(saved(scan, tmp_path))[..., 0], RAMP, atol=1)


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ((RAMP * 16).astype("u2"), {"photometric": "miniswhite"}, 255 - RAMP),
        ((RAMP * 2**24).astype("u4"), {}, RAMP),
        ((RAMP - 128).astype("i1"), {}, RAMP),
        ((COLOURS * 16).astype("u2"), {"photometric": "rgb"}, COLOURS),
        ((COLOURS * 16).astype("u2").transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}, COLOURS),
    ],
    ids=["white is zero", "uint32", "int8", "12-bit colour", "planar colour"],
)
def test_deep_and_signed_tiff(values, options, expected, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", values, **options)
    np.testing.assert_allclose(
        shown(tmp_path / "a.tif"), np.broadcast_to(np.atleast_3d(expected), COLOURS.shape), atol=1
    )


def test_12_bit_colour_in_png(tmp_path):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode((COLOURS * 16).astype("u2")))
    np.testing.assert_allclose(shown(tmp_path / "a.png"), COLOURS, atol=1)


def test_a_tagged_no_data_value_is_black_and_sets_no_window(tmp_path):
    values = np.where(RAMP == 100, -9999, RAMP / 255).astype("f4")
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=[(42113, "s", 0, "-9999")])
    np.testing.assert_allclose(shown(tmp_path / "a.tif")[..., 0], np.where(RAMP == 100, 0, RAMP), atol=1)


@pytest.mark.parametrize("name", ["a.tif", "a.png"])
def test_a_fourth_band_that_is_nowhere_opaque_is_no_alpha_unasked(name, tmp_path):
    Image.fromarray(np.dstack([COLOURS, RAMP // 20]).astype("u1")).save(tmp_path / name)
    with pytest.raises(UserError, match=r"nowhere opaque.*data.fourth_band=drop"):
        shown(tmp_path / name)
    np.testing.assert_equal(shown(tmp_path / name, fourth_band="drop"), COLOURS)
    assert shown(tmp_path / name, fourth_band="alpha").min() > 240


def test_an_earlier_export_refuses_a_file_that_its_release_misread(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", (RAMP - 128).astype("i1"))
    with pytest.raises(UserError, match="misread such files"):
        shown(tmp_path / "a.tif", refuses_misread_files=True)
