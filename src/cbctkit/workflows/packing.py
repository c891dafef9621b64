"""A bundle as a zip archive that needs only third-party packages."""

import json
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import cbctkit
from cbctkit.errors import InputError
from cbctkit.io import output_folder

_REQUIRED = ("LICENSE", "configs/metadata.json", "models/model.pt", "docs/README.md")
_CODE = (".py", ".typed", ".html")
_FOLDERS = {"configs": (".json", ".conf"), "docs": (".md", ".txt", ".png", ".jpg", ".svg")}


def pack_bundles(roots: Sequence[Path], output_dir: str | Path, *, overwrite: bool = False) -> list[Path]:
    """Write NAME_vX.Y.Z.zip for each bundle folder. The same sources give the same bytes."""
    for root, name in ((root, name) for root in roots for name in _REQUIRED):
        if not (root / name).is_file():
            raise InputError(f"The bundle {root.name} cannot be packed without its {name}.")
    names = [f"{root.name}_v{json.loads((root / _REQUIRED[1]).read_bytes())['version']}.zip" for root in roots]
    with output_folder(output_dir, overwrite=overwrite, names=names) as folder:
        for root, name in zip(roots, names, strict=True):
            with zipfile.ZipFile(folder / name, "w") as archive:
                for member, source in sorted(_members(root).items()):
                    entry = zipfile.ZipInfo(f"{root.name}/{member}")  # dated 1980
                    entry.create_system, entry.external_attr = 3, 0o100644 << 16
                    archive.writestr(entry, source.read_bytes(), zipfile.ZIP_DEFLATED)
    return [Path(output_dir, name) for name in names]


def _members(root: Path) -> dict[str, Path]:
    """Files are picked by folder and suffix, so that a user's runs and scans never travel along."""
    members = {name: root / name for name in _REQUIRED}
    for folder, suffixes in _FOLDERS.items():
        members.update(_files(root / folder, suffixes))
    for package in [Path(cbctkit.__path__[0]), *(marker.parent for marker in root.glob("*/__init__.py"))]:
        members.update(_files(package, _CODE))
    members.pop("configs/monailabel_train.json", None)  # MONAI Label leaves its list of cases there
    return members


def _files(folder: Path, suffixes: Sequence[str]) -> Iterator[tuple[str, Path]]:
    return ((path.relative_to(folder.parent).as_posix(), path) for path in folder.rglob("*") if path.suffix in suffixes)
