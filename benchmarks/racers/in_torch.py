"""PyTorch with fused Adam, eager or under `torch.compile`."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from racers import workloads as sizes
from racers.workloads import Workload

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width, sizes.NORM_EPSILON), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        layers = nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width, sizes.NORM_EPSILON), *layers)

    def forward(self, x: Any) -> Any:
        query, key, value = self.project(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):  # type: ignore[misc]
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.tokens = nn.Embedding(sizes.VOCABULARY, width := workload.width)
        self.positions = nn.Parameter(0.05 * torch.randn(workload.length, width))
        head = nn.LayerNorm(width, sizes.NORM_EPSILON), nn.Linear(width, sizes.VOCABULARY)
        self.rest = nn.Sequential(*(Block(width, workload.heads) for _ in range(workload.blocks)), *head)

    def forward(self, tokens: Any) -> Any:
        logits = self.rest(self.tokens(tokens[:, :-1]) + self.positions)
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


class Residual(nn.Module):  # type: ignore[misc]
    def __init__(self, before: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*normed_conv(before, width, 3, stride), nn.ReLU(True), *normed_conv(width, width))
        self.shortcut = nn.Sequential(*normed_conv(before, width, 1, stride)) if stride > 1 else nn.Identity()

    def forward(self, x: Any) -> Any:
        return (self.body(x) + self.shortcut(x)).relu_()


class ResNet(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        pairs = itertools.pairwise([(64, 1), *sizes.RESNET_BLOCKS])
        blocks = [Residual(before, width, stride) for (before, _), (width, stride) in pairs]
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, sizes.CLASSES)
        self.layers = nn.Sequential(*normed_conv(3, 64), nn.ReLU(True), *blocks, *head)

    def forward(self, images: Any, labels: Any) -> Any:
        return functional.cross_entropy(self.layers(images), labels)


def norm(width: int) -> Any:
    return nn.BatchNorm2d(width, sizes.NORM_EPSILON, 1 - sizes.MOMENTUM)


def normed_conv(before: int, width: int, size: int = 3, stride: int = 1) -> tuple[Any, Any]:
    return nn.Conv2d(before, width, size, stride, size // 2, bias=False), norm(width)


def dcgan(noise: int) -> list[Any]:
    generator, discriminator = [nn.Linear(noise, 4 * 4 * 512, bias=False), nn.Unflatten(1, (512, 4, 4))], []
    for wide, narrow in itertools.pairwise(sizes.DCGAN_WIDTHS[::-1]):
        generator += [norm(wide), nn.ReLU(True), nn.ConvTranspose2d(wide, narrow, 4, 2, 1, bias=False)]
    for index, (narrow, wide) in enumerate(itertools.pairwise(sizes.DCGAN_WIDTHS)):
        discriminator.append(nn.Conv2d(narrow, wide, 4, 2, 1, bias=False))
        discriminator += [*([norm(wide)] if index else []), nn.LeakyReLU(sizes.LEAK, True)]
    return [nn.Sequential(*generator, nn.Tanh()), nn.Sequential(*discriminator, nn.Flatten(), nn.Linear(8192, 1))]


def make_models(workload: Workload) -> list[Any]:
    def mlp(inputs: int, outputs: int, hidden: int = workload.width) -> Any:
        first, second, last = nn.Linear(inputs, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, outputs)
        return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), last)

    def normed(width: int) -> tuple[Any, Any]:
        return norm(width), nn.ReLU()

    if not workload.noise:
        return [Transformer(workload) if workload.heads else ResNet()]
    if workload.name == "dcgan":
        return dcgan(workload.noise)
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
    arrays = [torch.from_numpy(each).to(DEVICE) for each in workload.examples()]
    arrays = [each.permute(0, 3, 1, 2) if each.ndim == 4 else each for each in arrays]
    callables = [torch.compile(each) if compiled else each for each in models]

    def losses_of(batch: Any, *labels: Any) -> list[Any]:
        if len(models) == 1:
            return [callables[0](batch, *labels)]
        generator, discriminator = callables
        on_fake = discriminator(generator(torch.randn(len(batch), workload.noise, device=DEVICE)))
        softplus = functional.softplus
        return [softplus(-on_fake).mean(), (softplus(on_fake) + softplus(-discriminator(batch))).mean()]

    if compiled:  # Two backward passes go through one forward pass.
        torch._functorch.config.donated_buffer = False
    while True:
        sums = torch.zeros(len(models), device=DEVICE)
        for rows in torch.randperm(len(arrays[0]), device=DEVICE).view(workload.steps, -1):
            losses = losses_of(*(each[rows] for each in arrays))
            for loss, group in zip(losses, weights, strict=True):
                loss.backward(inputs=group, retain_graph=loss is not losses[-1])
            adam.step()
            adam.zero_grad()
            sums += torch.stack(losses).detach()
        sums.tolist()
        lap()
