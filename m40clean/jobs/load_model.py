"""Trained weights as a PyTorch module."""

import os

from m40clean.models.card import Card
from m40clean.models.layers import Network
from m40clean.models.registry import bundled, find_weights
from m40clean.models.weights import load_weights
from m40clean.tables import FilePath


def load_model(model: FilePath) -> tuple[Network, Card]:
    """The network of a bundled name, a weights file or a training's folder, and its card.

    It maps `(b, n, 3)` clouds to logits in the order of `card.classes`. It can be trained on;
    `network.frozen()` is a faster copy for inference.
    """
    return load_weights(find_weights(os.fspath(model), bundled()))
