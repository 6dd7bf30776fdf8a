"""JAX: a whole epoch in one `lax.scan`, with the data on the device and the state donated."""

import functools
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

    def mlp(inputs: int, outputs: int, hidden: int = workload.hidden) -> list[Any]:
        return [biased(inputs, hidden), biased(hidden, hidden), biased(hidden, outputs)]

    if workload.name == "transformer":
        n = sizes.WIDTH
        blocks = [
            [norm(n), biased(n, 3 * n), biased(n, n), norm(n), biased(n, 4 * n), biased(4 * n, n)]
            for _ in range(sizes.BLOCKS)
        ]
        return [[kernel(sizes.VOCABULARY, n), kernel(sizes.LENGTH, n), blocks, norm(n), biased(n, sizes.VOCABULARY)]]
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


def conv_generator(weights: Any, noise: Any) -> tuple[Any, Any]:
    widen = functools.partial(lax.conv_transpose, strides=(2, 2), padding="SAME", dimension_numbers=_LAYOUT)
    x, first = normed(weights[1], (noise @ weights[0]).reshape(-1, 7, 7, 64), (0, 1, 2))
    x, second = normed(weights[3], widen(nn.relu(x), weights[2]), (0, 1, 2))
    return jnp.tanh(widen(nn.relu(x), weights[4][0]) + weights[4][1]), (first, second)


def conv_discriminator(weights: Any, x: Any) -> Any:
    for kernel, bias in weights[:2]:
        x = nn.relu(lax.conv_general_dilated(x, kernel, (2, 2), "SAME", dimension_numbers=_LAYOUT) + bias)
    return dense(weights[2], x.reshape(len(x), -1))


def transformer_loss(weights: Any, tokens: Any) -> Any:
    table, positions, blocks, last_norm, head = weights
    x = table[tokens[:, :-1]] + positions
    for first_norm, project, merge, second_norm, widen, narrow in blocks:
        heads = dense(project, normed(first_norm, x, -1)[0]).reshape(*x.shape[:2], 3, sizes.HEADS, -1)
        x += dense(merge, nn.dot_product_attention(*jnp.moveaxis(heads, 2, 0), is_causal=True).reshape(x.shape))
        x += dense(narrow, nn.relu(dense(widen, normed(second_norm, x, -1)[0])))
    logs = nn.log_softmax(dense(head, normed(last_norm, x, -1)[0]))
    return -jnp.take_along_axis(logs, tokens[:, 1:, None], -1).mean()


def gradients_of(workload: Workload, weights: Any, batch: Any, key: Any) -> tuple[Any, Any, Any]:
    """With the losses and BatchNorm's statistics, from one forward pass."""
    if workload.name == "transformer":
        loss, gradients = jax.value_and_grad(transformer_loss)(weights[0], batch)
        return [gradients], loss[None], ()
    noise, is_conv = jax.random.normal(key, (len(batch), workload.noise)), workload.name == "conv"
    generate = conv_generator if is_conv else lambda weights, noise: (mlp(weights, noise), ())
    judge = conv_discriminator if is_conv else mlp

    def losses_of(generator: Any, discriminator: Any) -> Any:
        fake, statistics = generate(generator, noise)
        on_fake, on_real = judge(discriminator, fake), judge(discriminator, batch)
        return (nn.softplus(-on_fake).mean(), (nn.softplus(on_fake) + nn.softplus(-on_real)).mean()), statistics

    losses, backward, statistics = jax.vjp(losses_of, *weights, has_aux=True)
    one, zero = jnp.ones(()), jnp.zeros(())
    return [backward((one, zero))[0], backward((zero, one))[1]], jnp.stack(losses), statistics


def run(workload: Workload, lap: Callable[[], None], generator: str = "threefry2x32") -> None:
    def step(examples: Any, state: Any, drawn: Any) -> tuple[Any, Any]:
        (weights, m, v, count, moving), (rows, key) = state, drawn
        gradients, losses, statistics = gradients_of(workload, weights, examples[rows], key)
        count += 1
        rate = sizes.RATE * jnp.sqrt(1 - sizes.BETA_2**count) / (1 - sizes.BETA_1**count)
        m = jax.tree.map(lambda m, g: m + (g - m) * (1 - sizes.BETA_1), m, gradients)
        v = jax.tree.map(lambda v, g: v + (g * g - v) * (1 - sizes.BETA_2), v, gradients)
        weights = jax.tree.map(lambda w, m, v: w - rate * m / (jnp.sqrt(v) + sizes.EPSILON), weights, m, v)
        moving = jax.tree.map(lambda old, new: old + (new - old) * (1 - sizes.MOMENTUM), moving, statistics)
        return (weights, m, v, count, moving), losses

    @functools.partial(jax.jit, donate_argnums=0)
    def epoch(state: Any, examples: Any, order: Any, key: Any) -> tuple[Any, Any]:
        state, losses = lax.scan(functools.partial(step, examples), state, (order, jax.random.split(key, len(order))))
        return state, losses.mean(0)

    weights, examples, rng = make_weights(workload), jnp.asarray(workload.examples()), np.random.default_rng(0)
    key = jax.random.key(0, impl=generator)
    moving = gradients_of(workload, weights, examples[: workload.batch_size], key)[2]
    state = (weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2)), jnp.zeros(()), moving)
    while True:
        key, own = jax.random.split(key)
        state, means = epoch(state, examples, rng.permutation(len(examples)).reshape(workload.steps, -1), own)
        means.block_until_ready()
        lap()
