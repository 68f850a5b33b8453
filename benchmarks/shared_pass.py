"""What trials would gain from one pass over their shared base: its linears' time for their rows together and apart."""

import argparse
from functools import partial

import torch
import transformers

from benchmarks.gpu.speed import Clock
from benchmarks.measure import report
from benchmarks.workloads import SMOLLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=440, help="in one trial's micro-batch; default: vqa-rad's")
    parser.add_argument("--trials", type=int, default=6)
    arguments, clock = parser.parse_args(), Clock(torch.device("cpu"), "fp32")
    layers = transformers.AutoModel.from_pretrained(SMOLLM, dtype=torch.float32).layers  # the size of SmolVLM-256M's
    weights = [one.weight.detach() for one in layers.modules() if isinstance(one, torch.nn.Linear)]

    def passes(count: int, rows: int) -> None:
        inputs = {width: torch.randn(rows, width) for width in {weight.shape[1] for weight in weights}}
        for weight in weights * count:
            inputs[weight.shape[1]] @ weight.T @ weight  # forward and backward

    ways = {"apart": (arguments.trials, arguments.tokens), "together": (1, arguments.trials * arguments.tokens)}
    turns = [{way: clock.cost(partial(passes, *sizes)) for way, sizes in ways.items()} for _ in range(3)]
    apart, together = (min(turn[way] for turn in turns) for way in ways)
    report("the base's linears", {"seconds_apart": apart, "seconds_together": together, "gain": apart / together})


if __name__ == "__main__":
    main()
