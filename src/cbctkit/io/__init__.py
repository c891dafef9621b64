"""Files in and out. Every reader returns RAS mm, whatever the file's frame; see docs/formats.md."""

from cbctkit.io.image_files import IMAGE_SUFFIXES
from cbctkit.io.output import output_file, output_folder
from cbctkit.io.positions import PATIENT_POSITIONS
from cbctkit.io.scans import read_scan, write_scan
from cbctkit.io.transforms import write_alignment
from cbctkit.io.volumes import VolumeFile, open_volume, read_volume, write_volume

__all__ = [
    "IMAGE_SUFFIXES",
    "PATIENT_POSITIONS",
    "VolumeFile",
    "open_volume",
    "output_file",
    "output_folder",
    "read_scan",
    "read_volume",
    "write_alignment",
    "write_scan",
    "write_volume",
]
