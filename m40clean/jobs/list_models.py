"""The networks that can be trained, and the weights that come with them."""

from typing import NamedTuple

import torch

from m40clean.models.card import read_card
from m40clean.models.registry import NETWORKS, bundled, new_network


class Model(NamedTuple):
    name: str
    about: str
    parameters: int
    """For 40 classes."""
    embedding: int
    weights: str | None
    """How its bundled weights were trained, if it has any."""


def list_models() -> list[Model]:
    models, files = [], bundled()
    for name, entry in NETWORKS.items():
        with torch.random.fork_rng([]):
            count = sum(parameter.numel() for parameter in new_network(name, 40).parameters())
        history = read_card(files[name]).history if name in files else None
        models.append(Model(name, entry.about, count, entry.embedding, history))
    return models
