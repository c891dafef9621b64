"""Seconds for one training step of `paper_mm_stn`, in float32 and in mixed precision. On a CPU it is CPU time."""

import argparse
import time

import torch

from cbctkit.workflows import select_device
from sct_fusion.paper.losses import PaperLoss
from sct_fusion.paper.network import PaperNetwork


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=3, default=(184, 120, 184))
    arguments, device = parser.parse_args(), select_device(None)
    network, loss = PaperNetwork("paper_mm_stn").to(device), PaperLoss().to(device)
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    batch = {key: 500 * torch.randn(1, 1, *arguments.shape, device=device) for key in ("cbct", "ct", "target")}
    clock = time.perf_counter if device.type == "cuda" else time.process_time
    for name, mixed in (("float32", False), ("bfloat16", True)):
        seconds = []
        for _ in range(4):
            started = clock()
            with torch.autocast(device.type, torch.bfloat16, enabled=mixed):
                total = loss(network, batch)["loss"]
            total.backward()
            optimizer.step()
            total.item()  # waits for the device
            seconds.append(clock() - started)
        print(f"{name}: {min(seconds):.3f} s")


if __name__ == "__main__":
    main()
