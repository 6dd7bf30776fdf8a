"""Makes the shipped `sample` data set from the full Fashion-MNIST.

FOLDER holds the four .gz files of the data set. Debian's dataset-fashion-mnist package puts them in
/usr/share/datasets/fashion-mnist.
"""

import argparse
from pathlib import Path

import numpy as np

from stepkit.data.images.files import in_idx_files

SAMPLE = Path(__file__).parents[1] / "stepkit" / "data" / "sample" / "fashion_mnist.npz"
SPLITS = {"train": 500, "test": 100}  # The images of each class.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, default=SAMPLE)
    arguments = parser.parse_args()
    arrays: dict[str, np.ndarray] = {}
    for split, album in in_idx_files(arguments.folder).items():
        assert album.pixels is not None and album.labels is not None
        images, labels, count = album.pixels[..., 0], album.labels, SPLITS[split]
        chosen = np.sort(np.concatenate([np.flatnonzero(labels == label)[:count] for label in range(10)]))
        arrays |= {f"{split}_images": images[chosen], f"{split}_labels": labels[chosen]}
    np.savez_compressed(arguments.out, allow_pickle=False, **arrays)


if __name__ == "__main__":
    main()
