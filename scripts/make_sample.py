"""Makes the shipped `sample` data set from the full Fashion-MNIST.

FOLDER holds the four .gz files of the data set. Debian's dataset-fashion-mnist package puts them in
/usr/share/datasets/fashion-mnist.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np

SAMPLE = Path(__file__).parents[1] / "stepkit" / "data" / "sample" / "fashion_mnist.npz"
SPLITS = {"train": ("train", 500), "test": ("t10k", 100)}  # The files' prefix, and the images of each class.


def read_idx(path: Path) -> np.ndarray:
    content = gzip.decompress(path.read_bytes())
    rank = content[3]
    shape = np.frombuffer(content, ">u4", count=rank, offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * rank).reshape(shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, default=SAMPLE)
    arguments = parser.parse_args()
    arrays: dict[str, np.ndarray] = {}
    for split, (prefix, count) in SPLITS.items():
        images = read_idx(arguments.folder / f"{prefix}-images-idx3-ubyte.gz")
        labels = read_idx(arguments.folder / f"{prefix}-labels-idx1-ubyte.gz")
        chosen = np.sort(np.concatenate([np.flatnonzero(labels == label)[:count] for label in range(10)]))
        arrays |= {f"{split}_images": images[chosen], f"{split}_labels": labels[chosen]}
    np.savez_compressed(arguments.out, allow_pickle=False, **arrays)


if __name__ == "__main__":
    main()
