"""JAX: a call for each step, or a whole epoch in one `lax.scan`, with the data on the device and the state donated."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn

from racers import workloads as sizes
from racers.workloads import Workload

_LAYOUT = ("NHWC", "HWIO", "NHWC")


def make_weights(workload: Workload) -> list[Any]:
    rng = np.random.default_rng(0)

    def kernel(*shape: int) -> Any:
        return jnp.asarray(rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape), jnp.float32)

    def biased(*shape: int) -> list[Any]:
        return [kernel(*shape), jnp.zeros(shape[-1])]

    def norm(width: int) -> list[Any]:
        return [jnp.ones(width), jnp.zeros(width)]

    def mlp(inputs: int, outputs: int, hidden: int = workload.width) -> list[Any]:
        return [biased(inputs, hidden), biased(hidden, hidden), biased(hidden, outputs)]

    def normed_conv(before: int, width: int, size: int = 3) -> list[Any]:
        return [kernel(size, size, before, width), norm(width)]

    if workload.heads:
        n = workload.width
        blocks = [
            [norm(n), biased(n, 3 * n), biased(n, n), norm(n), biased(n, 4 * n), biased(4 * n, n)]
            for _ in range(workload.blocks)
        ]
        return [[kernel(sizes.VOCABULARY, n), kernel(workload.length, n), blocks, norm(n), biased(n, sizes.VOCABULARY)]]
    if workload.name == "resnet":
        blocks = [
            [normed_conv(before, n), normed_conv(n, n), normed_conv(before, n, 1) if stride > 1 else []]
            for (before, _), (n, stride) in itertools.pairwise([(64, 1), *sizes.RESNET_BLOCKS])
        ]
        return [[normed_conv(3, 64), blocks, biased(512, sizes.CLASSES)]]
    if workload.name == "dcgan":
        pairs = list(itertools.pairwise(sizes.DCGAN_WIDTHS))
        widening = [[norm(wide), kernel(4, 4, wide, narrow)] for narrow, wide in pairs[::-1]]
        narrowing = [kernel(4, 4, *pairs[0]), [normed_conv(*pair, 4) for pair in pairs[1:]], biased(8192, 1)]
        return [[kernel(workload.noise, 8192), widening], narrowing]
    if workload.name == "conv":
        generator = [kernel(workload.noise, 3136), norm(64), kernel(4, 4, 64, 32), norm(32), biased(4, 4, 32, 1)]
        return [generator, [biased(4, 4, 1, 32), biased(4, 4, 32, 64), biased(3136, 1)]]
    return [mlp(workload.noise, workload.example[0]), mlp(workload.example[0], 1)]


def dense(weights: Any, x: Any) -> Any:
    return x @ weights[0] + weights[1]


def normed(weights: Any, x: Any, axes: Any) -> tuple[Any, Any]:
    mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    return (x - mean) * lax.rsqrt(variance + sizes.NORM_EPSILON) * weights[0] + weights[1], (mean, variance)


def mlp(weights: Any, x: Any) -> Any:
    return dense(weights[2], nn.relu(dense(weights[1], nn.relu(dense(weights[0], x)))))


def convolved(x: Any, kernel: Any, stride: int) -> Any:
    return lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", dimension_numbers=_LAYOUT)


def widen(x: Any, kernel: Any) -> Any:
    return lax.conv_transpose(x, kernel, (2, 2), "SAME", dimension_numbers=_LAYOUT)


def conv_generator(weights: Any, noise: Any) -> tuple[Any, Any]:
    x, first = normed(weights[1], (noise @ weights[0]).reshape(-1, 7, 7, 64), (0, 1, 2))
    x, second = normed(weights[3], widen(nn.relu(x), weights[2]), (0, 1, 2))
    return jnp.tanh(widen(nn.relu(x), weights[4][0]) + weights[4][1]), (first, second)


def conv_discriminator(weights: Any, x: Any) -> tuple[Any, Any]:
    for kernel, bias in weights[:2]:
        x = nn.relu(convolved(x, kernel, 2) + bias)
    return dense(weights[2], x.reshape(len(x), -1)), ()


def dcgan_generator(weights: Any, noise: Any) -> tuple[Any, Any]:
    x, statistics = (noise @ weights[0]).reshape(-1, 4, 4, 512), []
    for scales, kernel in weights[1]:
        x, own = normed(scales, x, (0, 1, 2))
        x = widen(nn.relu(x), kernel)
        statistics.append(own)
    return jnp.tanh(x), statistics


def dcgan_discriminator(weights: Any, x: Any) -> tuple[Any, Any]:
    x, statistics = nn.leaky_relu(convolved(x, weights[0], 2), sizes.LEAK), []
    for kernel, scales in weights[1]:
        x, own = normed(scales, convolved(x, kernel, 2), (0, 1, 2))
        x = nn.leaky_relu(x, sizes.LEAK)
        statistics.append(own)
    return dense(weights[2], x.reshape(len(x), -1)), statistics


def resnet_loss(weights: Any, images: Any, labels: Any) -> tuple[Any, Any]:
    (stem, blocks, head), statistics = weights, []

    def layer(weights: Any, x: Any, stride: int = 1) -> Any:
        x, own = normed(weights[1], convolved(x, weights[0], stride), (0, 1, 2))
        statistics.append(own)
        return x

    x = nn.relu(layer(stem, images))
    for (first, second, shortcut), (_, stride) in zip(blocks, sizes.RESNET_BLOCKS, strict=True):
        x = nn.relu(layer(second, nn.relu(layer(first, x, stride))) + (layer(shortcut, x, stride) if shortcut else x))
    return -jnp.take_along_axis(nn.log_softmax(dense(head, x.mean((1, 2)))), labels[:, None], -1).mean(), statistics


def transformer_loss(weights: Any, tokens: Any, head_count: int) -> tuple[Any, Any]:
    table, positions, blocks, last_norm, head = weights
    x = table[tokens[:, :-1]] + positions
    for first_norm, project, merge, second_norm, widen, narrow in blocks:
        heads = dense(project, normed(first_norm, x, -1)[0]).reshape(*x.shape[:2], 3, head_count, -1)
        x += dense(merge, nn.dot_product_attention(*jnp.moveaxis(heads, 2, 0), is_causal=True).reshape(x.shape))
        x += dense(narrow, nn.relu(dense(widen, normed(second_norm, x, -1)[0])))
    logs = nn.log_softmax(dense(head, normed(last_norm, x, -1)[0]))
    return -jnp.take_along_axis(logs, tokens[:, 1:, None], -1).mean(), ()


def gradients_of(workload: Workload, weights: Any, batch: Any, key: Any) -> tuple[Any, Any, Any]:
    """With the losses and BatchNorm's statistics, from one forward pass."""
    if not workload.noise:
        loss_of = functools.partial(transformer_loss, head_count=workload.heads) if workload.heads else resnet_loss
        (loss, statistics), gradients = jax.value_and_grad(loss_of, has_aux=True)(weights[0], *batch)
        return [gradients], loss[None], statistics
    noise = jax.random.normal(key, (len(batch[0]), workload.noise))
    networks = {"conv": (conv_generator, conv_discriminator), "dcgan": (dcgan_generator, dcgan_discriminator)}
    generate, judge = networks.get(workload.name, (lambda weights, x: (mlp(weights, x), ()),) * 2)

    def losses_of(generator: Any, discriminator: Any) -> Any:
        fake, statistics = generate(generator, noise)
        (on_fake, of_fake), (on_real, of_real) = judge(discriminator, fake), judge(discriminator, batch[0])
        losses = nn.softplus(-on_fake).mean(), (nn.softplus(on_fake) + nn.softplus(-on_real)).mean()
        return losses, (statistics, of_fake, of_real)

    losses, backward, statistics = jax.vjp(losses_of, *weights, has_aux=True)
    one, zero = jnp.ones(()), jnp.zeros(())
    return [backward((one, zero))[0], backward((zero, one))[1]], jnp.stack(losses), statistics


def run(workload: Workload, lap: Callable[[], None], generator: str = "threefry2x32", scans: bool = True) -> None:
    def step(examples: Any, state: Any, drawn: Any) -> tuple[Any, Any]:
        (weights, m, v, count, moving), (rows, key) = state, drawn
        gradients, losses, statistics = gradients_of(workload, weights, [each[rows] for each in examples], key)
        count += 1
        rate = sizes.RATE * jnp.sqrt(1 - sizes.BETA_2**count) / (1 - sizes.BETA_1**count)
        m = jax.tree.map(lambda m, g: m + (g - m) * (1 - sizes.BETA_1), m, gradients)
        v = jax.tree.map(lambda v, g: v + (g * g - v) * (1 - sizes.BETA_2), v, gradients)
        weights = jax.tree.map(lambda w, m, v: w - rate * m / (jnp.sqrt(v) + sizes.EPSILON), weights, m, v)
        moving = jax.tree.map(lambda old, new: old + (new - old) * (1 - sizes.MOMENTUM), moving, statistics)
        return (weights, m, v, count, moving), losses

    @functools.partial(jax.jit, donate_argnums=0)
    def scanned(state: Any, examples: Any, order: Any, key: Any) -> tuple[Any, Any]:
        state, losses = lax.scan(functools.partial(step, examples), state, (order, jax.random.split(key, len(order))))
        return state, losses.mean(0)

    compiled = jax.jit(step, donate_argnums=1)

    def step_by_step(state: Any, examples: Any, order: Any, key: Any) -> tuple[Any, Any]:
        sums = 0
        for drawn in zip(order, jax.random.split(key, len(order)), strict=True):
            state, losses = compiled(examples, state, drawn)
            sums += losses
        return state, sums / len(order)

    epoch = scanned if scans else step_by_step
    weights, examples = make_weights(workload), [jnp.asarray(each) for each in workload.examples()]
    rng = np.random.default_rng(0)
    key = jax.random.key(0, impl=generator)
    shapes = jax.eval_shape(functools.partial(gradients_of, workload), weights, [each[:2] for each in examples], key)[2]
    moving = jax.tree.map(lambda each: jnp.zeros(each.shape), shapes)
    state = (weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2)), jnp.zeros(()), moving)
    while True:
        key, own = jax.random.split(key)
        state, means = epoch(state, examples, rng.permutation(len(examples[0])).reshape(workload.steps, -1), own)
        means.block_until_ready()
        lap()
