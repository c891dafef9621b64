"""A MONAI Deploy app for either bundle; see docs/monai-deploy.md."""

import argparse
import sys
from pathlib import Path

from monai.deploy.conditions import CountCondition
from monai.deploy.core import Application


class BundleApp(Application):
    """Reader, bundle, writer. The fusion bundle gives a DICOM series, and the reconstruction bundle a NIfTI file."""

    def __init__(self, bundle: Path, input_folder: Path, output_folder: Path) -> None:
        self.bundle, self.input_folder, self.output_folder = bundle, input_folder, output_folder
        super().__init__()

    def compose(self) -> None:
        from bundle_operators import BundleOperator, ReadScan, ReadSeriesPair, WriteSeries, WriteVolume

        is_fusion = (self.bundle / "sct_fusion").is_dir()
        read, write = (ReadSeriesPair, WriteSeries) if is_fusion else (ReadScan, WriteVolume)
        ports = ("image", "planning_ct") if is_fusion else ("image",)
        reader = read(self, CountCondition(self, 1), folder=self.input_folder, name="reader")
        bundle = BundleOperator(self, bundle=self.bundle, inputs=ports, name="bundle")
        writer = write(self, folder=self.output_folder, name="writer")
        self.add_flow(reader, bundle, {(port, port) for port in ports})
        self.add_flow(bundle, writer, {("pred", "pred")})
        if is_fusion:
            self.add_flow(reader, writer, {("sources", "sources")})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundle", type=Path, required=True, help="an unpacked bundle")
    parser.add_argument("-i", "--input", type=Path, required=True, help="the folder of one case")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the folder to write into")
    arguments = parser.parse_args()
    if not (arguments.bundle / "configs" / "inference.json").is_file():
        sys.exit(f"Error: {arguments.bundle} is not an unpacked bundle.")
    sys.path.insert(0, str(arguments.bundle.resolve()))
    from cbctkit.errors import InputError

    try:
        BundleApp(arguments.bundle.resolve(), arguments.input, arguments.output).run()
    except (InputError, OSError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
