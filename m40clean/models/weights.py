"""Reading and writing a network's weights, as safetensors with a card."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from m40clean.errors import BadInput
from m40clean.models.card import Card, read_card
from m40clean.models.layers import Network
from m40clean.models.registry import new_network
from m40clean.outputs import new_file

# Only a norm without momentum reads this counter.
_COUNTER = "num_batches_tracked"


def load_weights(path: Path) -> tuple[Network, Card]:
    """An ordinary module in evaluation mode, on the CPU, and its card."""
    card = read_card(path)
    with torch.random.fork_rng([]):
        network = new_network(card.network, len(card.classes), card.images)
    tensors, expected = _without_counters(load_file(path)), _without_counters(network.state_dict())
    for name in sorted(tensors.keys() | expected.keys()):
        if (
            name not in tensors
            or name not in expected
            or tensors[name].shape != expected[name].shape
        ):
            raise BadInput(f"{path}: is not {card.network}: '{name}' is missing, odd or misshapen")
        if not tensors[name].float().isfinite().all():
            raise BadInput(f"{path}: '{name}' holds non-finite values")
    network.load_state_dict(tensors, strict=False)
    return network.eval(), card


def save_weights(path: Path, state: Mapping[str, Tensor], card: Card, half: bool = False) -> None:
    """With `half`, matrices are float16. Norms stay float32, since a variance can overflow."""
    tensors = {
        name: tensor.half() if half and tensor.dim() > 1 else tensor
        for name, tensor in _without_counters(state).items()
    }
    save_tensors(path, tensors, card.metadata())


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with new_file(path) as partial:
        partial.write_bytes(save(plain, metadata))


def _without_counters(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in state.items() if not name.endswith(_COUNTER)}
