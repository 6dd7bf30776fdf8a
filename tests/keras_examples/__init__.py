"""Tiny models in the style of keras.io's examples, in plain Keras and TensorFlow.

Seed with `keras.utils.set_random_seed`, build one, and train it with `model.fit(**arguments, epochs=...)`.
"""

from collections.abc import Callable

from . import adaptive_augmentation, autoencoders, diffusion, gans, similarity, supervised, translation
from .example import Example
from .noise import without_noise

__all__ = ["EXAMPLES", "Example", "without_noise"]

EXAMPLES: dict[str, Callable[[], Example]] = {
    "dcgan": gans.dcgan,
    "wgan_gp": gans.wgan_gp,
    "conditional_gan": gans.conditional_gan,
    "cyclegan": translation.cyclegan,
    "adaptive_augmentation": adaptive_augmentation.gan_with_ada,
    "vae": autoencoders.vae,
    "vq_vae": autoencoders.vq_vae,
    "distillation": supervised.distillation,
    "simclr": similarity.simclr,
    "diffusion": diffusion.diffusion,
    "siamese": similarity.siamese,
    "classifier": supervised.classifier,
}
