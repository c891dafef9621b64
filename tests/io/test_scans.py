import json
import re

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
import torch

from cbctkit.errors import InputError
from cbctkit.geometry import LPS_TO_RAS, ORBITS, Grid, Scanner, make_orbit
from cbctkit.images import Scan
from cbctkit.io import open_scan, read_scan, write_scan
from cbctkit.solvers import fdk

VIEWS, ROWS, COLUMNS, PIXEL = 36, 24, 32, 3.0
BEAD = np.array([6.0, -4.0, 9.0])  # in RTK's frame
CIRCLE = {"source_isocenter_mm": 200, "source_detector_mm": 400, "pixel_mm": PIXEL}


def vectors_of(angles_deg, offset_mm=0.0):
    """RTK's circle about y, written out by hand."""
    sin, cos = np.sin(np.radians(angles_deg)), np.cos(np.radians(angles_deg))
    out, across = np.column_stack([sin, 0 * sin, cos]), np.column_stack([cos, 0 * sin, -sin])
    return np.stack([200 * out, -200 * out + offset_mm * across, PIXEL * across, 0 * out + [0, PIXEL, 0]], axis=1)


def chords(vectors):
    """Line integrals through a ball of radius 9 mm and 0.05 per mm."""
    rows, columns = (np.indices((ROWS, COLUMNS)) - (np.reshape((ROWS, COLUMNS), (2, 1, 1)) - 1) / 2)[..., None]
    source, center, across, down = vectors.transpose(1, 0, 2)[:, :, None, None]
    rays = center + columns * across + rows * down - source
    miss = np.linalg.norm(np.cross(BEAD - source, rays), axis=-1) / np.linalg.norm(rays, axis=-1)
    return (0.1 * np.sqrt(np.maximum(81 - miss**2, 0))).astype(np.float32)


ANGLES = np.arange(VIEWS) * 10.0
VECTORS = vectors_of(ANGLES)
DATA = chords(VECTORS)


def write_geometry(folder, form, angles, offset_mm):
    vectors = vectors_of(angles, offset_mm)
    source, center, across, down = vectors.transpose(1, 0, 2)
    inverse = np.linalg.inv(
        np.stack([across, down, center - (COLUMNS - 1) / 2 * across - (ROWS - 1) / 2 * down - source], 2)
    )
    matrices = np.concatenate([inverse, -inverse @ source[..., None]], 2) * np.resize([-3, 0.01, 7], (VIEWS, 1, 1))
    path = folder / form
    if form == "rtk.xml":
        views = "".join(f"<Projection><GantryAngle>{angle}</GantryAngle></Projection>" for angle in angles)
        path.write_text(
            '<RTKThreeDCircularGeometry version="3"><SourceToIsocenterDistance>200</SourceToIsocenterDistance>'
            f"<SourceToDetectorDistance>400</SourceToDetectorDistance><ProjectionOffsetX>{offset_mm}</ProjectionOffsetX>"
            f"{views}</RTKThreeDCircularGeometry>"
        )
    elif form == "circle.yaml":
        path.write_text(
            f"source_isocenter_cm: 20\nsource_detector_m: 4e-1\npixel_um: 3000\ncolumn_offset_mm: {offset_mm}\n"
            f"start_deg: {angles[0]}\narc_deg: {VIEWS * (angles[1] - angles[0])}\n"
        )
    elif form == "circle.json":
        path.write_text(json.dumps(CIRCLE | {"column_offset_mm": offset_mm, "angles_rad": np.radians(angles).tolist()}))
    elif form == "matrices.json":
        path.write_text(json.dumps(matrices.tolist()))
    elif form == "matrices.npy":
        np.save(path, matrices)
    else:
        np.savetxt(
            path,
            {"vectors.txt": vectors.reshape(-1, 12), "stacked.txt": matrices.reshape(-1, 4)}.get(
                form, matrices.reshape(-1, 12)
            ),
        )
    return path


@pytest.fixture
def files(tmp_path):
    np.save(tmp_path / "p.npy", DATA)
    (tmp_path / "g.json").write_text(json.dumps(CIRCLE))
    return tmp_path / "p.npy", tmp_path / "g.json"


def bead_of(scan, scale=1.0):
    """The reconstructed bead's centre (LPS) and value."""
    volume = fdk(scan, Grid.centered(24, 2.0 * scale))
    core = volume.data > 0.7 * volume.data.max()
    return volume.grid.points()[core].mean(dim=0).numpy() * [-1, -1, 1] / scale, float(
        volume.data[core].median()
    ) * scale


@pytest.mark.parametrize(
    "form",
    [
        "rtk.xml",
        "circle.yaml",
        "circle.json",
        "vectors.txt",
        "matrices.txt",
        "stacked.txt",
        "matrices.npy",
        "matrices.json",
    ],
)
@pytest.mark.parametrize(("angles", "offset_mm"), [(ANGLES, 28.8), (77 - ANGLES, -28.8)])
def test_one_scan_in_every_form_puts_the_bead_in_one_place(tmp_path, form, angles, offset_mm):
    np.save(tmp_path / "p.npy", chords(vectors_of(angles, offset_mm)))
    pixel_mm = PIXEL if form == "rtk.xml" else None
    opened = open_scan(tmp_path / "p.npy", write_geometry(tmp_path, form, angles, offset_mm), pixel_mm=pixel_mm)
    center, value = bead_of(opened.scan)
    np.testing.assert_allclose(center, BEAD, atol=0.6)
    assert (value, opened.checks) == (pytest.approx(0.05, rel=0.05), [])


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_the_length_unit_does_not_matter(files, scale):
    np.save(files[0].with_name("v.npy"), scale * VECTORS.reshape(-1, 12))
    center, value = bead_of(read_scan(files[0], files[0].with_name("v.npy")), scale)
    np.testing.assert_allclose([*center, 100 * value], [*BEAD, 5], atol=0.3)


@pytest.mark.parametrize(
    ("position", "lps"),
    [
        ("HFS", (6, -9, -4)),
        ("FFS", (-6, -9, 4)),
        ("HFP", (-6, 9, -4)),
        ("ffp", (6, 9, 4)),
        ("HFDR", (9, 6, -4)),
        ("FFDL", (-9, 6, 4)),
    ],
)
def test_patient_positions_in_rtk_and_astra_terms(files, position, lps):
    projections, astra = files[0].with_name("astra.npy"), files[0].with_name("v.npy")
    np.save(astra, (VECTORS[..., [0, 2, 1]] * [1, -1, 1]).reshape(-1, 12))
    np.save(projections, DATA.swapaxes(0, 1))
    for pair in (files, (projections, astra)):
        np.testing.assert_allclose(bead_of(read_scan(*pair, patient_position=position))[0], lps, atol=0.3)


NAMES = [f"{vector}{axis}" for vector in ("src", "d", "u", "v") for axis in "XYZ"]
TABLE = [[f"{value:.9f}" for value in row] for row in VECTORS.reshape(-1, 12)]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + "\r\n".join(",".join(row) for row in [NAMES, *TABLE]) + "\r\n\r\n",
        "Scan 12, March\n\n" + "\n".join(";".join(row).replace(".", ",") + ";" for row in [NAMES, *TABLE]),
        "\n".join("\t".join([str(number), *row]) for number, row in enumerate(TABLE)),
        "# made by hand\n" + "\n".join("  ".join(row).replace("-", "\u2212") + " # view" for row in TABLE),
        "\n".join(", ".join(f'"{cell}"' for cell in ["note", *row[::-1]]) for row in [NAMES, *TABLE]),
    ],
    ids=["windows", "european", "numbered", "commented", "reordered"],
)
def test_typed_tables_read_the_same(files, text):
    files[0].with_name("g.csv").write_bytes(text.encode())
    trajectory = read_scan(files[0], files[0].with_name("g.csv")).trajectory
    np.testing.assert_allclose(trajectory.moved(LPS_TO_RAS).vectors, VECTORS, atol=1e-8)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("g.csv", "1,2,3\n4,x,6", "Line 2.*'x'"),
        ("g.csv", "1,2,3\n#REF!,5,6", "Line 2.*REF"),
        ("g.csv", ",".join(f"{name} (cm)" for name in NAMES) + "\n1,2,3", "another unit"),
        ("g.csv", "1,2,3\n4,5", "Line 2.*2 numbers"),
        ("g.csv", "1,2,3\n4,5,6", "12 numbers"),
        ("g.csv", "\n".join(",".join(row[3:] + row[:3]) for row in TABLE), "neither"),
        ("g.csv", "\n".join(",".join(row) for row in TABLE[1:]), "36 views.*35"),
        ("g.json", json.dumps(CIRCLE | {"angles": [0]}), "carry their unit"),
        ("g.json", json.dumps(CIRCLE | {"pixel_cm": 1}), "twice"),
        ("g.json", json.dumps(CIRCLE | {"source_detector_mm": 100}), "at least"),
        ("g.yaml", "pixel_mm: 0,4", "number like"),
        ("g.yaml", "a: &x [1]\nb: *x", "aliases"),
        ("g.xml", '<RTKThreeDCircularGeometry version="1"/>', "version 2 or 3"),
        ("g.xml", '<RTKThreeDCircularGeometry version="3"><Projection/></RTKThreeDCircularGeometry>', "parallel"),
    ],
    ids=range(14),
)
def test_bad_geometry_is_named(files, name, text, message):
    files[0].with_name(name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_scan(files[0], files[0].with_name(name))


@pytest.mark.parametrize(
    ("key", "angles"), [("angles_rad", np.linspace(0, 360, VIEWS)), ("angles_deg", np.radians(ANGLES))]
)
def test_angles_in_the_wrong_unit_warn(files, key, angles):
    files[1].write_text(json.dumps(CIRCLE | {key: angles.tolist()}))
    with pytest.warns(UserWarning, match="radians"):
        read_scan(*files)


def test_an_rtk_geometry_needs_the_pixels_place(files):
    xml, image = write_geometry(files[0].parent, "rtk.xml", ANGLES, 0), sitk.GetImageFromArray(DATA)
    image.SetSpacing([PIXEL, PIXEL, 1])
    sitk.WriteImage(image, str(xml.with_name("p.mha")))
    for projections in (files[0], xml.with_name("p.mha")):
        with pytest.raises(InputError, match="--pixel-mm"):
            read_scan(projections, xml)


@pytest.mark.parametrize("offset_mm", [0, 28.8])
def test_rtks_matrices_lead_to_the_headers_mm(files, offset_mm):
    folder = files[0].parent
    scan = read_scan(files[0], write_geometry(folder, "rtk.xml", ANGLES, offset_mm), pixel_mm=PIXEL)
    write_scan(scan, folder / "p.mha", folder / "g.xml")
    (folder / "m.txt").write_text("".join(re.findall("<Matrix>([^<]*)", (folder / "g.xml").read_text("utf-8"))))
    trajectory = read_scan(folder / "p.mha", folder / "m.txt").trajectory
    np.testing.assert_allclose(trajectory.vectors, scan.trajectory.vectors, atol=1e-6)


@pytest.mark.parametrize("orbit", ORBITS)
def test_any_orbit_round_trips(tmp_path, orbit):
    trajectory = make_orbit(orbit, Scanner((5, 7)), 20).resized((4, 7))
    pairs = [("p.mha", "g.xml"), ("p.nii.gz", "g.xml"), ("p.nrrd", "g.csv")]
    for each, names in zip((trajectory, trajectory.transposed(), trajectory), pairs, strict=True):
        scan = Scan(torch.linspace(0, 5, 560).view(each.shape), each)
        write_scan(scan, *(tmp_path / name for name in names))
        back = open_scan(*(tmp_path / name for name in names)).scan
        np.testing.assert_allclose(back.trajectory.vectors, each.vectors, atol=1e-5)
        assert torch.equal(back.data, scan.data)


@pytest.mark.parametrize("form", ["folder", "stack.tif", "pages.tif", "p.npz"])
def test_projection_containers(files, form):
    path = files[0].with_name(form)
    if form == "folder":
        path.mkdir()
        (path / "log.txt").write_text("notes")
    for number, view in enumerate(DATA):
        if form in ("folder", "pages.tif"):
            tifffile.imwrite(path / f"view_{number}.tif" if form == "folder" else path, view, append=True)
    if form in ("stack.tif", "p.npz"):
        (tifffile.imwrite if form == "stack.tif" else np.savez)(path, DATA)
    np.testing.assert_array_equal(read_scan(path, files[1]).data, DATA)


def test_counts_with_dead_pixels_and_zeros(files):
    random = np.random.default_rng(0)
    dark, gain = random.uniform(90, 110, (ROWS, COLUMNS)).round(), random.uniform(2e4, 3e4, (ROWS, COLUMNS)).round()
    gain[3, 4] = gain[:, 29] = 0
    counts = (dark + gain * np.exp(-DATA)).round().astype(np.uint16)
    counts[5, 20, 2], counts[6, 1, 1], counts[:, 22, 16] = 0, 50, 65535
    for name, array in {"p": counts, "flat": np.stack([dark + gain] * 2), "dark": dark}.items():
        np.save(files[0].with_stem(name), array)
    opened = open_scan(*files, flat=files[0].with_stem("flat"), dark=files[0].with_stem("dark"))
    np.testing.assert_allclose(opened.scan.data[..., :28], DATA[..., :28], atol=1e-3)
    assert np.abs(opened.scan.data.numpy() - DATA).max() < 0.3
    assert opened.checks[0].message.startswith("26 dead pixels and 2 readings")


@pytest.mark.parametrize("air", [5000, "5000", "auto"])
def test_counts_with_an_air_level(files, air):
    np.save(files[0], np.random.default_rng(0).poisson(5000 * np.exp(-DATA)))
    assert abs((read_scan(*files, air=air).data.numpy() - DATA).mean()) < 2e-3


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        ((1e4 * np.exp(-DATA)).astype(np.uint16), {}, "raw counts"),
        (1e4 * np.exp(-DATA), {}, "raw counts"),
        (np.exp(-DATA), {}, "--air 1"),
        (-DATA, {}, "must be positive"),
        (DATA + 0.02, {"air": 1e4}, "line integrals already"),
        (DATA, {"air": -1}, "air level"),
        (np.where(DATA.max() == DATA, np.nan, DATA), {}, "NaN"),
        (DATA.astype(object), {}, "NumPy array of numbers"),
    ],
)
def test_what_is_no_line_integral_is_refused(files, array, options, message):
    np.save(files[0], array)
    with pytest.raises(InputError, match=message):
        read_scan(*files, **options)


def test_line_integrals_in_other_units_only_warn(files):
    np.save(files[0], 1000 * DATA)
    with pytest.warns(UserWarning, match="not per mm"):
        assert read_scan(*files).data.max() == pytest.approx(1000 * DATA.max())
