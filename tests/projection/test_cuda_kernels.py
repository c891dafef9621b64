"""The Triton kernels against the Numba ones: in the interpreter always, and on a GPU where there is one."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from cbctkit.geometry import Grid, Scanner, make_orbit
from cbctkit.projection import Projector, cpu
from cbctkit.projection.tables import ray_table, voxel_table

triton = pytest.importorskip("triton")
cuda = pytest.importorskip("cbctkit.projection.cuda")


def steep_setup(shape, detector_shape, views):
    pose = np.eye(4)
    pose[:3, :3] = Rotation.from_rotvec((0.3, -0.2, 0.5)).as_matrix()
    scanner = Scanner(detector_shape, 60 / detector_shape[1], 40, 70)
    return Grid.centered(shape, np.divide((30, 24, 36), shape)).moved(pose), make_orbit(
        "saddle", scanner, views, amplitude_deg=70
    )


def test_interpreted_kernels_equal_the_cpu_kernels():
    """Triton picks its interpreter on import, so this file is run again as a program."""
    subprocess.run([sys.executable, __file__], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


def compare_in_the_interpreter(model, make_table, transpose):
    grid, trajectory = steep_setup((3, 5, 34), (5, 35), 3)
    torch.manual_seed(0)
    start = torch.rand(3, *grid.shape), torch.rand(3, *trajectory.shape)
    results = []
    for kernels in cpu, cuda:
        volumes, projections = (data.clone() for data in start)
        getattr(kernels, model)(volumes, make_table(grid, trajectory), projections, transpose=transpose)
        results.append(volumes - start[0] if transpose else projections - start[1])
    assert results[0].abs().max() > 1
    assert (results[1] - results[0]).norm() < 1e-4 * results[0].norm()


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("name", ["trace_rays", "visit_voxels"])
def test_kernels_compile_for_an_h100(name, transpose):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    kernel = getattr(cuda, name)
    values = {"CHANNELS": 16 if transpose else 1, "SHARED": 2, "ROWS": 2}
    constants = {each: values.get(each, transpose) for each in kernel.arg_names if each.isupper()}
    kinds = dict.fromkeys(("volume", "rays", "matrices", "projections"), "*fp32") | {"view_numbers": "*i64"}
    kinds |= dict.fromkeys(("lead_down", "lead_across"), "fp32")
    signature = {each: "constexpr" if each in constants else kinds.get(each, "i32") for each in kernel.arg_names}
    compiled = triton.compile(
        ASTSource(kernel, signature, constants), target=GPUTarget("cuda", 90, 32), options=cuda._LAUNCH
    )
    assert "sm_90" in compiled.asm["ptx"] and compiled.asm["cubin"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("channels", [1, 19])
@pytest.mark.parametrize("operation", ["forward", "adjoint", "backproject"])
def test_gpu_equals_cpu_with_gradients(operation, channels):
    grid, trajectory = steep_setup((45, 37, 70), (51, 67), 70)
    data = torch.rand(channels, *(grid.shape if operation == "forward" else trajectory.shape))
    results = []
    for device in "cpu", "cuda":
        leaf = data.to(device).requires_grad_()
        output = getattr(Projector(grid, trajectory), operation)(leaf)
        results.append((output.detach().cpu(), torch.autograd.grad(output, leaf, output)[0].cpu()))
    for expected, found in zip(*results, strict=True):
        assert (found - expected).norm() < 1e-3 * expected.norm()


if __name__ == "__main__":
    for direction in False, True:
        compare_in_the_interpreter("joseph", ray_table, direction)
        compare_in_the_interpreter("voxel_driven", voxel_table, direction)
