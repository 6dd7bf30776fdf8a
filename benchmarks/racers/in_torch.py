"""PyTorch with fused Adam, eager or under `torch.compile`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from racers import workloads as sizes
from racers.workloads import Workload

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int = sizes.WIDTH) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width, sizes.NORM_EPSILON), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        layers = nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width, sizes.NORM_EPSILON), *layers)

    def forward(self, x: Any) -> Any:
        query, key, value = self.project(x).unflatten(-1, (3, sizes.HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(sizes.VOCABULARY, sizes.WIDTH)
        self.positions = nn.Parameter(0.05 * torch.randn(sizes.LENGTH, sizes.WIDTH))
        head = nn.LayerNorm(sizes.WIDTH, sizes.NORM_EPSILON), nn.Linear(sizes.WIDTH, sizes.VOCABULARY)
        self.rest = nn.Sequential(*(Block() for _ in range(sizes.BLOCKS)), *head)

    def forward(self, tokens: Any) -> Any:
        logits = self.rest(self.tokens(tokens[:, :-1]) + self.positions)
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def make_models(workload: Workload) -> list[Any]:
    def mlp(inputs: int, outputs: int, hidden: int = workload.hidden) -> Any:
        first, second, last = nn.Linear(inputs, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, outputs)
        return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), last)

    def normed(width: int) -> tuple[Any, Any]:
        return nn.BatchNorm2d(width, sizes.NORM_EPSILON, 1 - sizes.MOMENTUM), nn.ReLU()

    if workload.name == "transformer":
        return [Transformer()]
    if workload.name != "conv":
        return [mlp(workload.noise, workload.example[0]), mlp(workload.example[0], 1)]
    generator = nn.Sequential(
        *(nn.Linear(workload.noise, 7 * 7 * 64, bias=False), nn.Unflatten(1, (64, 7, 7)), *normed(64)),
        *(nn.ConvTranspose2d(64, 32, 4, 2, 1, bias=False), *normed(32), nn.ConvTranspose2d(32, 1, 4, 2, 1), nn.Tanh()),
    )
    convolutions = nn.Conv2d(1, 32, 4, 2, 1), nn.ReLU(), nn.Conv2d(32, 64, 4, 2, 1), nn.ReLU()
    return [generator, nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(7 * 7 * 64, 1))]


def run(workload: Workload, lap: Callable[[], None], threads: int = 0, compiled: bool = False) -> None:
    torch.set_num_threads(threads or torch.get_num_threads())
    torch.set_flush_denormal(True)  # As TensorFlow and XLA do.
    models = [each.to(DEVICE, memory_format=torch.channels_last) for each in make_models(workload)]
    weights = [list(each.parameters()) for each in models]
    every_weight = [each for group in weights for each in group]
    adam = torch.optim.Adam(every_weight, sizes.RATE, (sizes.BETA_1, sizes.BETA_2), sizes.EPSILON, fused=True)
    examples = torch.from_numpy(workload.examples()).to(DEVICE)
    examples = examples.permute(0, 3, 1, 2) if examples.ndim == 4 else examples
    callables = [torch.compile(each) if compiled else each for each in models]

    def losses_of(batch: Any) -> list[Any]:
        if len(models) == 1:
            return [callables[0](batch)]
        generator, discriminator = callables
        on_fake = discriminator(generator(torch.randn(len(batch), workload.noise, device=DEVICE)))
        softplus = functional.softplus
        return [softplus(-on_fake).mean(), (softplus(on_fake) + softplus(-discriminator(batch))).mean()]

    if compiled:  # Two backward passes go through one forward pass.
        torch._functorch.config.donated_buffer = False
    while True:
        sums = torch.zeros(len(models), device=DEVICE)
        for rows in torch.randperm(len(examples), device=DEVICE).view(workload.steps, -1):
            losses = losses_of(examples[rows])
            for loss, group in zip(losses, weights, strict=True):
                loss.backward(inputs=group, retain_graph=loss is not losses[-1])
            adam.step()
            adam.zero_grad()
            sums += torch.stack(losses).detach()
        sums.tolist()
        lap()
