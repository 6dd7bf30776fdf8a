"""`stepkit.images`, on data as people keep it."""

import gzip
import io
import pickle
import struct
import threading
import zipfile
import zlib
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

import stepkit
from stepkit import StepkitError
from stepkit.data.images import array_files, batching, files, pixels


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
    monkeypatch.setattr(batching, "_MEMORY_BYTES", 4 * 16)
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


@pytest.mark.parametrize("kind", ["set", "set.npz"])
@pytest.mark.parametrize(("held", "shades"), [("val test", [1, 2]), ("valid", [1, 1]), ("test", [2, 2])])
def test_val_and_test_are_alike_in_a_folder_and_an_archive(kind, held, shades):
    arrays = {"interval": np.arange(3)}
    for split in ["train", *held.split()]:
        shade = {"tr": 0, "va": 1, "te": 2}[split[:2]]
        save(f"set/{split}/a/1.png", Image.new("L", (2, 2), shade))
        arrays |= {f"x_{split}": np.full((1, 2, 2), shade, np.uint8), f"y_{split}": np.array(["a"])}
    np.savez("set.npz", **arrays)
    found = [everything(kind, split=each, labels=True, holdout=0.5)[0].max() for each in ("train", "val", "test")]
    assert found == [0, *shades]


def test_a_test_split_that_is_not_asked_for_changes_nothing():
    for name in ("train/cat/1", "train/dog/1", "val/dog/1", "test/all/1"):
        save(f"set/{name}.png")
    assert everything("set", split="val", labels=True, classes=2)[1].tolist() == [1]
    with pytest.raises(StepkitError, match="has the class 'all'"):
        everything("set", split="test", labels=True)
    Path("set/test/all/1.png").write_text("broken")
    assert everything("set", labels=True)[1].tolist() == [0, 1]


@pytest.mark.parametrize("rows", [[[1, 0, 1], [0, 1, 0]], [[0, 0, 0], [0, 1, 0]], [[0.25, 0.75, 0], [0.5, 0.5, 0]]])
def test_labels_that_are_not_one_hot_stay_rows(rows):
    np.savez("x.npz", x_train=RAMP[:2], y_train=rows, x_val=RAMP[:1], y_val=[[0, 0, 1]])
    train, val = (everything("x.npz", split=each, labels=True)[1] for each in ("train", "val"))
    assert (train.tolist(), val.tolist(), train.dtype) == (rows, [[0, 0, 1]], np.float32)
    with pytest.raises(StepkitError, match="3 labels for each image, which are not one-hot"):
        everything("x.npz", labels=True, classes=10)


def test_an_archive_may_hold_other_files():
    np.savez("x.npz", images=RAMP, labels=np.eye(6) * 0.9 + 0.01, notes=np.array({"by": "me"}))
    with zipfile.ZipFile("x.npz", "a") as archive:
        for name in ("README.txt", "docs/", "__MACOSX/._images.npy"):
            archive.writestr(name, "" if name.endswith("/") else "Some words.")
    np.testing.assert_equal(everything("x.npz", labels=True), (RAMP[..., None], np.arange(6)))


@pytest.mark.parametrize("shape", [(10**6, 10**3, 10**3), (10**40, 28, 28), (-1, 28, 28)])
def test_a_header_cannot_claim_more_than_the_file_holds(shape):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": shape})
    Path("x.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile("x.npz", "w") as archive:
        archive.write("x.npy")
    for name in ("x.npy", "x.npz"):
        with pytest.raises(StepkitError, match="a header claims the shape"):
            everything(name)


def test_what_inflates_hugely_is_refused_unread(monkeypatch):
    monkeypatch.setattr(array_files, "_SMALL_BYTES", 1000)
    np.savez_compressed("x.npz", images=np.zeros((1000, 28, 28), np.uint8))
    with pytest.raises(StepkitError, match="claims to hold 784,128 bytes, more than 200 times"):
        everything("x.npz")
    for side, size, cause in [(2**31, 0, "of memory"), (100, 10**6, "200 times"), (2, 10**6, "header claims 8 bytes")]:
        content = bytes([0, 0, 8, 3]) + struct.pack(">3I", *[side] * 3) + bytes(size)
        Path("train-images-idx3-ubyte.gz").write_bytes(gzip.compress(content))
        with pytest.raises(StepkitError, match=cause):
            everything(".")


def test_only_so_many_pixels_are_decoded_at_once(monkeypatch):
    pair, threads, fitted = threading.Barrier(2), set(), pixels._fitted

    def counted(image, shape):
        threads.add(threading.get_ident())
        pair.wait(60)  # As many as fit are still decoded side by side.
        return fitted(image, shape)

    for index in range(16):
        save(f"photos/{index}.png")
    monkeypatch.setattr(batching, "PIXEL_LIMIT", 2 * 4 * 4)
    monkeypatch.setattr(pixels, "_fitted", counted)
    assert len(everything("photos", size=2)) == 16 and len(threads) == 2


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
