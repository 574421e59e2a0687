"""Each network's training step at its protocol's batch, beside its plain version's.

On a CPU, the two take turns, and each time is the best of three.
"""

from collections.abc import Callable

import plain
import torch

from benchmarks.measuring import Bench
from benchmarks.networks import device_and_examples, report
from m40clean.models.registry import MAIN_NETWORKS, new_network
from m40clean.training.hardware import pick_hardware
from m40clean.training.protocols import PROTOCOLS
from m40clean.training.speed import seconds_per_call, training_rate


def run(bench: Bench) -> None:
    device, examples = device_and_examples(bench)
    for name in MAIN_NETWORKS:
        protocol = PROTOCOLS["pointnext" if "pointnext" in name else "simpleview"].settled(name)
        hardware = pick_hardware(device, "auto", bench.eager)
        points = torch.from_numpy(examples.clouds[: protocol.batch]).to(device)
        step = plain_step(name, new_network(name, len(examples.classes)).to(device), points)
        ours, theirs = 0.0, 0.0
        # On CUDA a round is many steps, and compiles anew.
        for _ in range(1 if device == "cuda" else 3):
            ours = max(ours, training_rate(name, protocol, examples, hardware))
            theirs = max(theirs, len(points) / seconds_per_call(step, device))
        report(f"{name}, batch {len(points)}", ours, theirs)


def plain_step(name: str, network: torch.nn.Module, points: torch.Tensor) -> Callable[[], None]:
    weights, optimiser = network.state_dict(keep_vars=True), torch.optim.Adam(network.parameters())
    labels = torch.arange(len(points), device=points.device) % 2

    def step() -> None:
        optimiser.zero_grad()
        logits = plain.NETWORKS[name](weights, points, True)[1]
        torch.nn.functional.cross_entropy(logits, labels).backward()
        optimiser.step()

    return step
