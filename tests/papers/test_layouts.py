import json

import pytest
from pydicom.uid import CTImageStorage

from cbctkit.errors import InputError
from cbctkit.io.dicom.objects import item, new_series, save
from sct_fusion.paper.layouts import find_cases


def found(root, names, **options):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return [
        (case.patient, *(path and path.relative_to(root).as_posix() for path in (case.cbct, case.ct, case.mask)))
        for case in find_cases(root, **options)
    ]


def test_cbctlits(tmp_path):
    names = [f"TRAINCBCTSimulated/{views}/REC-{number}.nii" for views in (32, 64) for number in (1, 10)]
    cts = [f"TRAINCTAlignedToCBCT/volume-{number}.nii" for number in (1, 10)]
    assert found(tmp_path, names + cts, views=[64]) == [("1", names[2], cts[0], None), ("10", names[3], cts[1], None)]
    with pytest.raises(InputError, match=r"\[32, 64\] views"):
        find_cases(tmp_path, [48])


@pytest.mark.parametrize(("case", "suffix"), [("Task2/pelvis/2PA001", "nii.gz"), ("Task2/AB/2ABA002", "mha")])
def test_synthrad(tmp_path, case, suffix):
    names = [f"{case}/{role}.{suffix}" for role in ("cbct", "ct", "mask")]
    others = ["Task2/AB/overviews/a.png", "Task1/AB/1ABA001/mr.mha", "Task1/AB/1ABA001/ct.mha"]
    assert found(tmp_path, names + others) == [(case.rpartition("/")[2], *names)]


def test_pancreatic(tmp_path):
    study = tmp_path / "Pancreas-CT-CB_001" / "study"
    series = [
        ("PANCREAS DI", "Philips", "1.1"),
        ("Aligned CB07", "Varian", "1.1"),
        ("Aligned resampled CB02", "Varian", "1.1"),
    ]
    for number, (description, maker, frame) in enumerate([*series, ("", "Varian", "1.2"), ("", "Varian", "1.3")]):
        dataset = new_series(item(FrameOfReferenceUID=frame), CTImageStorage, "CT", number, description)
        dataset.Manufacturer = maker
        (study / str(number)).mkdir(parents=True)
        save(dataset, study / str(number) / "1-001.dcm")
    assert [(case.patient, case.cbct.name, case.ct.name) for case in find_cases(tmp_path)] == [
        ("Pancreas-CT-CB_001", "1", "0"),
        ("Pancreas-CT-CB_001", "2", "0"),
    ]


def test_datalist(tmp_path):
    entry = {"image": "./imagesTr/a.nii", "label": "labelsTr/a.nii", "patient": 7}
    (tmp_path / "dataset.json").write_text(json.dumps({"training": [entry], "test": ["imagesTs/b.nii"]}))
    with pytest.raises(InputError, match="does not exist"):
        find_cases(tmp_path)
    assert found(tmp_path, ["imagesTr/a.nii", "labelsTr/a.nii"]) == [("7", "imagesTr/a.nii", "labelsTr/a.nii", None)]


def test_plain_cts_and_an_empty_folder(tmp_path):
    with pytest.raises(InputError, match="no cases"):
        find_cases(tmp_path)
    cases = found(tmp_path, ["x_1_a.nii.gz", "x_1_b.mha", "x_2.nrrd", "notes.txt"])
    assert [case[:2] for case in cases] == [("x_1", None), ("x_1", None), ("x_2", None)]
