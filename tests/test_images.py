"""`stepkit.images`, on data as people keep it."""

import gzip
import pickle
import struct
import zlib
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

import stepkit
from stepkit import StepkitError
from stepkit.data.images import files, loader


def save(path, image=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (image or Image.new("L", (4, 4), 100)).save(path, **options)


def everything(name, **options):
    return stepkit.images(name, 1000, **options).arrays


def test_every_format_and_mode_gives_the_same_grey(caplog):
    grey = Image.new("L", (9, 5), 100)
    deep = Image.fromarray(np.full((5, 9), 100 * 257, np.uint16))
    kinds = {
        **{f"{mode}.png": grey.convert(mode) for mode in ("L", "LA", "P", "RGB", "RGBA")},
        **{f"deep.{suffix}": deep for suffix in ("png", "tif", "pgm")},
        **{f"фото 猫/a/[b].{suffix}": grey for suffix in ("JPG", "jpeg", "Bmp", "gif", "webp", "TIFF")},
        "cmyk.jpg": grey.convert("CMYK"),
        "float.tif": Image.fromarray(np.full((5, 9), 100 / 255, np.float32)),
        "large.jpg": grey.resize((900, 700)),
    }
    for name, image in kinds.items():
        save(f"photos/{name}", image)
    for stray in (".DS_Store", "._L.png", "Thumbs.db", "__MACOSX/L.png", ".thumbs/a.png", "notes.txt"):
        Path("photos", stray).parent.mkdir(exist_ok=True)
        Path("photos", stray).write_text("no image")
    Path("photos/loop").symlink_to(".")
    caplog.set_level("INFO", "stepkit")
    found = everything("photos", size=6, channels=1)
    assert (found.shape, found.dtype) == ((len(kinds), 6, 6, 1), np.uint8)
    np.testing.assert_allclose(found, 100, atol=2)
    assert "Found 17 images in photos." in caplog.text and "as no images: 1 .txt." in caplog.text
    assert everything("photos").shape == (len(kinds), 5, 9, 3)


def test_a_photo_stands_upright_and_what_is_transparent_is_white():
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was held on its side.
    save("turned/a.png", Image.fromarray(np.array([[0, 0], [200, 200]], np.uint8)), exif=exif)
    assert everything("turned")[0, :, :, 0].tolist() == [[200, 0], [200, 0]]
    save("clear/a.png", Image.new("RGBA", (2, 2), (9, 9, 9, 0)))
    assert (everything("clear") == 255).all()


def test_subfolders_are_classes_and_a_held_out_split_is_apart():
    for shade in range(20):
        save(f"pets/{'dog' if shade % 2 else 'cat/young'}/{shade}.png", Image.new("L", (2, 2), shade))
    train, test = (everything("pets", labels=True, holdout=0.2, split=split) for split in ("train", "test"))
    assert len(test[0]) == 4 and sorted([*train[0][:, 0, 0, 0], *test[0][:, 0, 0, 0]]) == list(range(20))
    assert all((images[:, 0, 0, 0] % 2 == labels).all() for images, labels in (train, test))
    with pytest.raises(StepkitError, match=r"has 2 classes, but the recipe is set for 1\. Pass --classes 2"):
        everything("pets", labels=True, classes=1)
    save("pets/loose.png")
    with pytest.raises(StepkitError, match=r"loose\.png lies in no subfolder"):
        everything("pets", labels=True)


def test_a_folder_may_bring_its_own_splits():
    for name in ("Train/a/1", "Train/b/1", "val/b/1"):
        save(f"set/{name}.png")
    assert [everything("set", labels=True, split=each, holdout=0.5)[1].tolist() for each in ("train", "test")] == [
        [0, 1],
        [1],
    ]


def png_header(side):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)) + chunk(b"IDAT", b"")
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "cannot be read: it is no image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "cannot be read: it is no image"),
        (png_header(8), "cannot be read: .*truncated"),
        *((png_header(side), "has more than 80,000,000 pixels") for side in (9_000, 11_000, 60_000)),
    ],
    ids=["empty", "postscript", "cut", "large", "larger", "huge"],
)
def test_a_bad_file_is_named(content, cause):
    save("photos/good.png")
    Path("photos/bad.png").write_bytes(content)
    with pytest.raises(StepkitError, match=f"photos/bad.png {cause}"):
        everything("photos", size=4)


def test_a_large_folder_streams_the_same_batches(monkeypatch):
    for shade in range(5):
        save(f"photos/{shade % 2}/{shade}.png", Image.new("L", (4, 4), shade))
    held = stepkit.images("photos", 2, labels=True)
    monkeypatch.setattr(loader, "_MEMORY_BYTES", 4 * 16)
    streamed = stepkit.images("photos", 2, labels=True)
    assert isinstance(streamed, stepkit.OwnRows)
    for _, one, other in zip(range(7), stepkit.endless(held, 1), stepkit.endless(streamed, 1), strict=False):
        np.testing.assert_equal(one, other)


RAMP = np.arange(6 * 5 * 7, dtype=np.uint8).reshape(6, 5, 7)


@pytest.mark.parametrize(
    "stored",
    [
        RAMP,
        RAMP[..., None],
        RAMP[:, None],
        RAMP / 255,
        RAMP / 127.5 - 1,
        RAMP * 1.0,
        RAMP.astype(int),
        RAMP * np.uint16(257),
    ],
    ids=["plain", "channel", "channel first", "unit", "signed", "float", "int", "deep"],
)
def test_arrays_in_any_usual_form(stored):
    np.save("x.npy", stored)
    np.savez("x.npz", x=stored, y=np.array(list("bacabc")))
    images, labels = everything("x.npz", labels=True)
    np.testing.assert_equal([everything("x.npy"), images], [RAMP[..., None]] * 2)
    assert labels.tolist() == [1, 0, 2, 0, 1, 2]


def test_an_archive_with_splits_and_one_hot_labels():
    np.savez("x.npz", x_train=RAMP, y_train=np.eye(6), x_test=RAMP[:2], y_test=np.eye(6)[[4, 2]])
    images, labels = everything("x.npz", split="test", labels=True, size=4, channels=3)
    assert (images.shape, labels.tolist()) == ((2, 4, 4, 3), [4, 2])


class Trap:
    def __reduce__(self):
        return open, ("unpickled", "w")


@pytest.mark.parametrize(
    ("write", "name", "message"),
    [
        (lambda: np.savez("x.npz", images=np.array([Trap()])), "x.npz", "never unpickled"),
        (lambda: np.save("x.npy", np.array([Trap()])), "x.npy", "never unpickled"),
        (lambda: Path("x.npy").write_bytes(pickle.dumps(Trap())), "x.npy", "never unpickled"),
        (lambda: Path("x.npz").write_bytes(b"PK\x03\x04"), "x.npz", "cannot be read as arrays"),
        (lambda: np.savez("x.npz", a=RAMP, b=RAMP), "x.npz", r"not clear which array.*a \[6, 5, 7\]"),
        (lambda: np.save("x.npy", RAMP[0]), "x.npy", r"shape \[5, 7\], which are no images"),
        (lambda: np.save("x.npy", RAMP * np.nan), "x.npy", "values from nan"),
        (lambda: Path("empty").mkdir(), "empty", "holds no images"),
        (lambda: save("one.png"), "one.png", "no file of arrays"),
        (lambda: None, "fashion_mnist", "Did you mean 'fashion-mnist'"),
    ],
)
def test_what_cannot_be_read_gets_the_cause(write, name, message):
    write()
    with pytest.raises(StepkitError, match=message):
        everything(name)
    assert not Path("unpickled").exists()


def test_a_named_set_comes_from_a_local_copy_and_else_from_keras(monkeypatch):
    def offline():
        raise Exception("URL fetch failure")

    monkeypatch.setattr(files, "DEBIAN_FOLDER", Path())
    monkeypatch.setattr(keras.datasets.mnist, "load_data", offline)
    with pytest.raises(StepkitError, match="could not download it"):
        everything("mnist")
    monkeypatch.setattr(keras.datasets.mnist, "load_data", lambda: ((RAMP, np.arange(6)), (RAMP[:1], np.arange(1))))
    assert len(everything("mnist", split="test")) == 1
    Path("mnist").mkdir()
    for prefix in ("train", "t10k"):
        for kind, array in {"images-idx3": RAMP[:3], "labels-idx1": RAMP[0, 0, :3]}.items():
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            Path(f"mnist/{prefix}-{kind}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
    np.testing.assert_equal(everything("mnist", split="test", labels=True), (RAMP[:3, ..., None], [0, 1, 2]))
