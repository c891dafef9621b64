"""What is scanned in training and evaluation: CTs and meshes in a folder, or the built-in phantoms."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path

from cbctkit.errors import InputError
from cbctkit.images import Volume
from cbctkit.io import IMAGE_SUFFIXES, read_volume
from cbctkit.simulation import MESH_SUFFIXES, torso_phantom

Source = Path | int | Mapping[str, str]  # a file, the seed of a built-in torso, or a MONAI record


def find_sources(dataset_dir: str | Sequence[str] | None, phantom_seeds: Sequence[int] = range(12)) -> list[Source]:
    """The CTs and meshes directly in one folder, or in several (a list, or joined by commas)."""
    if dataset_dir is None:
        print("No --dataset_dir was given, so the built-in phantoms are used.")
        return list(phantom_seeds)
    sources: list[Source] = []
    for folder in dataset_dir.split(",") if isinstance(dataset_dir, str) else dataset_dir:
        files = [
            path for path in Path(folder).glob("[!.]*") if path.name.lower().endswith(IMAGE_SUFFIXES + MESH_SUFFIXES)
        ]
        if not files:
            raise InputError(f"Found no CT (NIfTI, MHA, NRRD) or mesh in {folder}. Check --dataset_dir.")
        sources += sorted(files)
    return sources


def split(sources: Sequence[Source], part: str) -> list[Source]:
    """The "training" or the "validation" part. Every twelfth source validates, from the sixth on."""
    validation = list(sources[5::12])
    return validation if part == "validation" else [source for source in sources if source not in validation]


def is_mesh(source: Source) -> bool:
    return isinstance(source, Path) and source.suffix.lower() in MESH_SUFFIXES


def name_of(source: Source) -> str:
    return source.name.split(".")[0] if isinstance(source, Path) else f"phantom {source}"


def read_ct(source: Source) -> Volume:
    """Attenuation per mm. A record's CT is its label, or else its image."""
    return _cached_ct(Path(source.get("label") or source["image"]) if isinstance(source, Mapping) else source)


@lru_cache(maxsize=32)
def _cached_ct(source: Path | int) -> Volume:
    return (torso_phantom(seed=source) if isinstance(source, int) else read_volume(source, unit="HU")).to_attenuation()
