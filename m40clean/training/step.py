"""One training step: augmentation, loss, gradient and update, without waiting for the device."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from m40clean.models.layers import Network
from m40clean.training.augment import augmented
from m40clean.training.examples import Examples
from m40clean.training.hardware import Hardware
from m40clean.training.protocols import Protocol

WARM_UP_STEPS = 3


def classification_loss(logits: Tensor, labels: Tensor, kind: str) -> Tensor:
    """`smooth` aims at 0.8 for the true class, and shares 0.2 among the others."""
    classes = logits.shape[1]
    smoothing = 0.2 * classes / (classes - 1) if kind == "smooth" else 0.0
    return functional.cross_entropy(logits, labels, label_smoothing=smoothing)


class Step:
    """Call it with the numbers of `batch` examples. `protocol` is settled."""

    def __init__(
        self, network: Network, protocol: Protocol, examples: Examples, hardware: Hardware
    ) -> None:
        device = hardware.device
        network.to(device).multiply_in(hardware.dtype).stream()
        self.network = network.train()
        self.batch = min(protocol.batch or 0, len(examples))
        self.rate = torch.zeros((), device=device)
        self.totals = torch.zeros(3, device=device)
        """The sums of the steps' losses and accuracies, and the number that were skipped."""
        self._protocol = protocol
        self._clouds = torch.from_numpy(examples.clouds).to(device)
        self._labels = torch.from_numpy(examples.labels).to(device)
        self._numbers = torch.zeros(self.batch, dtype=torch.int64, device=device)
        self._parameters = list(network.parameters())
        self._statistics = [b for b in network.buffers() if b.is_floating_point()]
        self._decoupled = protocol.optimiser == "adamw-cosine"
        spared = [p for p in self._parameters if self._decoupled and p.dim() == 1]
        decayed = [p for p in self._parameters if not self._decoupled or p.dim() > 1]
        groups: list[dict[str, Any]] = [
            {"params": decayed},
            {"params": spared, "weight_decay": 0.0},
        ]
        self.optimiser = torch.optim.Adam(
            groups if spared else groups[:1],
            lr=self.rate,
            weight_decay=protocol.weight_decay or 0.0,
            decoupled_weight_decay=self._decoupled,
            fused=True,
        )
        self._forward = network.logits_and_penalty
        if hardware.compiled:
            # Every network and batch size counts against one limit of recompilations.
            torch.compiler.reset()
            self._forward = torch.compile(self._forward, dynamic=False)
        # Autograd and cuBLAS keep state by stream, so the capture uses that of the warm-up.
        self._stream = torch.cuda.Stream() if hardware.compiled else None
        self._calls = 0
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, numbers: Tensor) -> None:
        self._numbers.copy_(numbers)
        self._calls += 1
        if self._stream is None:
            self._run()
        elif self._calls <= WARM_UP_STEPS:
            # These are real steps, in which kernels compile and the optimiser makes its state.
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                self._run()
            torch.cuda.current_stream().wait_stream(self._stream)
        else:
            if self._graph is None:
                # The fused update is the same either way; set earlier, the flag draws a warning.
                for group in self.optimiser.param_groups:
                    group["capturable"] = True
                self._graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self._graph, stream=self._stream):
                    self._run()
            self._graph.replay()

    def moments(self) -> dict[str, Tensor]:
        """The optimiser's state, as named tensors."""
        state = self.optimiser.state_dict()["state"]
        return {f"{number}.{key}": state[number][key] for number in state for key in state[number]}

    def restore(self, moments: dict[str, Tensor]) -> None:
        state: dict[int, dict[str, Tensor]] = {}
        for name, tensor in moments.items():
            number, key = name.split(".")
            state.setdefault(int(number), {})[key] = tensor
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": state})
        for group in self.optimiser.param_groups:
            group["lr"] = self.rate  # Loading has put a copy in its place.

    def _flatten_statistics(self) -> Tensor:
        """Return a copy of the batch norms' running statistics, as one vector."""
        return torch.cat([self.totals[:0], *(buffer.flatten() for buffer in self._statistics)])

    def _restore_statistics(self, statistics: Tensor) -> None:
        parts = statistics.split([buffer.numel() for buffer in self._statistics])
        values = [part.view_as(b) for part, b in zip(parts, self._statistics, strict=True)]
        if values:
            torch._foreach_copy_(self._statistics, values)

    def _run(self) -> None:
        self.optimiser.zero_grad()
        labels = self._labels[self._numbers]
        old_statistics = self._flatten_statistics()
        logits, penalty = self._forward(augmented(self._clouds[self._numbers], self._protocol))
        loss = classification_loss(logits, labels, self._protocol.loss) + penalty
        loss.backward()
        size = torch.nn.utils.get_total_norm(
            [p.grad for p in self._parameters if p.grad is not None]
        )
        if self._decoupled:
            torch.nn.utils.clip_grads_with_norm_(self._parameters, 1.0, size)
        statistics = self._flatten_statistics()
        fine = (size + loss.detach()).isfinite() & statistics.isfinite().all()
        self._restore_statistics(torch.where(fine, statistics, old_statistics))
        # The fused optimiser reads this flag on the device, and then changes nothing.
        self.optimiser.found_inf = skipped = (~fine).float()  # type: ignore[attr-defined]
        self.optimiser.step()
        accuracy = (logits.argmax(1) == labels).float().mean()
        self.totals += torch.stack([torch.where(fine, loss.detach(), 0), accuracy, skipped])
