"""PointNet (Qi et al., 2017), with both of its transforms."""

import torch
from torch import Tensor, nn

from m40clean.models.layers import Block, Layers, Linear, Network, widened

_PENALTY = 0.001


class _Transform(Block):
    """Predicts a `(b, k, k)` matrix from `(b, n, k)` points."""

    def __init__(self, k: int) -> None:
        super().__init__()
        self.points = Layers(k, 64, 128, 1024, bias=True)
        self.hidden, self.out = Layers(1024, 512, 256, bias=True), Linear(256, k * k)

    def forward(self, x: Tensor) -> Tensor:
        k = x.shape[2]
        change = widened(self.out(self.hidden(self.points.pooled(x)))).view(-1, k, k)
        return change + torch.eye(k, device=x.device)


class _Head(Layers):
    def __init__(self, classes: int) -> None:
        super().__init__(1024, 512, 256, bias=True)
        self.dropout, self.out = nn.Dropout(0.3), Linear(256, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.norm(2)(self.dropout(self.linear(2)(self.layer(1, x)))).relu())


class PointNet(Network):
    cuda_batch = 256

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.transform1, self.first = _Transform(3), Layers(3, 64, bias=True)
        self.transform2 = _Transform(64)
        self.second = Layers(64, 128, 1024, bias=True, activate_last=False)
        self.head = _Head(classes)

    def embed(self, points: Tensor) -> Tensor:
        return self._embeddings_and_matrix(points)[0]

    def logits_and_penalty(self, points: Tensor) -> tuple[Tensor, Tensor]:
        embeddings, matrix = self._embeddings_and_matrix(points)
        skew = matrix @ matrix.mT - torch.eye(64, device=points.device)
        return self.classify(embeddings), _PENALTY * torch.linalg.matrix_norm(skew).mean()

    def _embeddings_and_matrix(self, points: Tensor) -> tuple[Tensor, Tensor]:
        features = self.first(points @ self.transform1(points))
        matrix = self.transform2(features)
        return widened(self.second.pooled(features @ self.cast(matrix))), matrix
