"""Times cbctkit beside its peers, in one run, and prints a Markdown table of the ratios."""

import argparse
from pathlib import Path

import torch

PARTS = ("operators", "solvers", "process", "gpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all that can run here")
    parser.add_argument("--scan", type=Path, help="for `process`: a folder with projections.mha and geometry.xml")
    parser.add_argument("--size", type=int, help="voxels across, in place of each part's own sizes")
    options = parser.parse_args()
    can_run = {"process": options.scan is not None, "gpu": torch.cuda.is_available()}
    parts = options.parts or [part for part in PARTS if can_run.get(part, True)]
    if unfit := [part for part in parts if part not in PARTS or not can_run.get(part, True)]:
        parser.error(f"Cannot run {unfit[0]!r}. The parts are {', '.join(PARTS)}; process needs --scan, gpu a GPU.")

    print(f"{torch.get_num_threads()} threads\n\n| job | peer | peer, s | cbctkit, s | ratio |\n|---|---|---|---|---|")
    for part in parts:
        if part == "gpu":
            import gpu_peers

            results = gpu_peers.operators([options.size] if options.size else [256, 512])
        else:
            import rtk_peer

            results = rtk_peer.process(options.scan) if part == "process" else getattr(rtk_peer, part)(options.size)
        for job, peer, theirs, ours in results:
            print(f"| {job} | {peer} | {theirs:.3g} | {ours:.3g} | {theirs / ours:.1f}× |", flush=True)


if __name__ == "__main__":
    main()
