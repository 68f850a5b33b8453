"""Times the encoding of ChartQA's charts beside this CPU's arithmetic limit. Needs no Ray."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.gpu.speed import Clock
from benchmarks.measure import report
from benchmarks.workloads import WORKLOADS
from raytune_vlm.recipe import load_recipe
from raytune_vlm.tasks.protocol import Placement

PLACEMENT, SIDE = Placement(torch.device("cpu"), "fp32"), 2048
CLOCK = Clock(PLACEMENT.device, PLACEMENT.precision)


def peak_rate() -> float:
    """Operations a second in a large fp32 product, by the faster of BLAS and oneDNN, at its best of ten."""
    square = torch.randn(SIDE, SIDE)
    forms = [square, square.to_mkldnn()] if torch.backends.mkldnn.is_available() else [square]
    return 2 * SIDE**3 / min(CLOCK.cost(partial(torch.nn.functional.linear, one, one)) for one in forms * 10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=20)
    count, workload = parser.parse_args().images, WORKLOADS["chartqa"]
    images = [image.read_bytes() for _, _, image in workload.examples()[:count] if image]
    with tempfile.TemporaryDirectory() as scratch:
        recipe = workload.recipe(Path(scratch, "cache"), 1) | {"output": f"{scratch}/run"}
        task, plain_task = (load_recipe(recipe, [f"fast.fused_layers={on}"]).make_task() for on in ("true", "false"))
        encode, plain = task.build_encoder(PLACEMENT), plain_task.build_encoder(PLACEMENT)
        pixels = [task.pixels(image) for image in images]
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:  # it misses a CPU's fused kernels
            plain(pixels[:1])
        encode(pixels[:1])
        rate = peak_rate()
        figures = {
            "processor_seconds": CLOCK.cost(lambda: [task.pixels(image) for image in images]) / len(images),
            "tower_seconds": CLOCK.cost(lambda: [encode([one]) for one in pixels]) / len(images),
            "unfused_tower_seconds": CLOCK.cost(lambda: [plain([one]) for one in pixels]) / len(images),
            "limit_seconds": counter.get_total_flops() / rate,
        }
    report("encoding an image", figures | {"gflop": counter.get_total_flops() / 1e9, "peak_gflops": rate / 1e9})


if __name__ == "__main__":
    main()
