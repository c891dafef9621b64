import io
import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from cbctkit.checks import Check
from cbctkit.geometry import Grid, Scanner, make_orbit
from cbctkit.images import Volume
from cbctkit.reports import Planes, Summary, curve_figure, orbit_figure, write_report, write_result

GRID = Grid.centered((20, 16, 12), 2.0, (50, -30, 10))
TURNED = Grid(
    (12, 20, 16), GRID.voxel_to_world @ np.array([[0, -1, 0, 19], [0, 0, 1, 0], [-1, 0, 0, 11], [0, 0, 0, 1]])
)


@pytest.mark.parametrize("grid", [GRID, TURNED])
def test_pictures_are_radiological_whatever_the_array_order(grid):
    right_front_top = (grid.points().numpy() > grid.center_mm).all(axis=-1)
    volume = Volume(grid.points()[..., 0].new_tensor(right_front_top), grid)
    figure = Planes(grid, grid.center_mm + 5).figure("", "", volume, (0, 1))
    for picture, shape in zip(figure.pictures, [(16, 20), (12, 20), (12, 16)], strict=True):
        expected = np.zeros(shape)
        expected[: shape[0] // 2, : shape[1] // 2] = 255
        np.testing.assert_array_equal(np.asarray(Image.open(io.BytesIO(picture.content)))[..., 0], expected)
    assert [picture.sides for picture in figure.pictures] == ["RA", "RS", "AS"]


def test_the_page_is_self_contained_and_text_stays_text(tmp_path):
    text = "<script>alert(1)</script>"
    figures = [orbit_figure(make_orbit("wobble", Scanner(), 9), GRID), curve_figure(text, text, {0: 0.0}, text)]
    checks = [Check(text, False, text)]
    write_report([Summary(title=text, method=text, settings={text: [text]}, checks=checks, figures=figures)], tmp_path)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "<script" not in page and "&lt;script&gt;" in page and "not a medical device" in page
    assert re.findall(r'(?:src|href)="(\w+)', page) == ["data"] * 4
    for picture in (picture for figure in figures for picture in figure.pictures):
        assert b"nan" not in picture.content
        assert not ElementTree.fromstring(picture.content).findall(".//{*}script")


def test_the_result_is_strict_json(tmp_path):
    check = Check("fit", np.False_, "None found.", np.float32("nan"))
    write_result(Summary(title="", method="tv", settings={"mm": np.ones(2)}, checks=[check]).record(), tmp_path)
    result = json.loads((tmp_path / "result.json").read_text("utf-8"))
    assert result["checks"] == [{"name": "fit", "passed": False, "message": "None found.", "value": None}]
    assert result["settings"] == {"mm": [1.0, 1.0]}
