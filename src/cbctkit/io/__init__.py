"""Files in and out. Every reader returns RAS mm, whatever the file's frame; see docs/formats.md."""

from typing import TYPE_CHECKING, Any

from cbctkit.io.image_files import IMAGE_SUFFIXES
from cbctkit.io.output import csv_text, output_file, output_folder
from cbctkit.io.positions import PATIENT_POSITIONS
from cbctkit.io.scans import ScanFile, open_scan, read_scan, write_scan
from cbctkit.io.transforms import write_alignment
from cbctkit.io.volumes import VolumeFile, open_volume, read_volume, write_volume

if TYPE_CHECKING:
    from cbctkit.checks import Check

__all__ = [
    "IMAGE_SUFFIXES",
    "PATIENT_POSITIONS",
    "ScanFile",
    "VolumeFile",
    "csv_text",
    "open_scan",
    "open_volume",
    "output_file",
    "output_folder",
    "read_scan",
    "read_volume",
    "write_alignment",
    "write_dicom",
    "write_scan",
    "write_volume",
]


def write_dicom(*arguments: Any, **options: Any) -> "list[Check]":
    """`cbctkit.io.dicom.export.write_dicom`; pydicom is imported only when this is called."""
    from cbctkit.io.dicom import export

    return export.write_dicom(*arguments, **options)
