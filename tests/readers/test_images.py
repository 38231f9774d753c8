from functools import partial

import numpy as np
import pytest
from helpers import call, coco_of, refusal, save_image, save_json, write_split
from PIL import Image

from data import load_dataset
from decode.tiles import resized
from readers import cache_filler, images
from readers.cache_filler import CacheFiller
from readers.fingerprint import fingerprint
from readers.images import FrameCache
from readers.tiling import with_tiles
from runtime.cli import Problem
from runtime.files import free_bytes


def test_missing_and_truncated_images_are_all_listed(tmp_path):
    write_split(tmp_path / "train", ["a.png", "b.png", "c.jpg", "d.jpg", "e.bmp"])
    write_split(tmp_path / "val", ["a.png", "z.png"])
    (tmp_path / "val/a.png").unlink()  # and train's a.png must not stand in for it
    for name in ("b.png", "c.jpg", "e.bmp"):
        (tmp_path / "train" / name).write_bytes((tmp_path / "train" / name).read_bytes()[:-90])
    with (tmp_path / "train/d.jpg").open("ab") as file:
        file.write(b"what a phone appends")
    message = refusal(call, "data", tmp_path)
    assert all(name in message for name in ("no image file for a.png", "b.png", "c.jpg", "e.bmp"))
    assert "d.jpg" not in message


def test_an_edit_to_an_uncompressed_image_changes_the_fingerprint(tmp_path):
    write_split(tmp_path / "train", ["a.bmp"])
    before, image = (fingerprint(load_dataset([tmp_path])), Image.open(tmp_path / "train/a.bmp").copy())
    image.putpixel((0, 47), (1, 2, 3))
    image.save(tmp_path / "train/a.bmp")
    assert fingerprint(load_dataset([tmp_path])) != before


def pixels_of(folder, image, name, declared=(64, 48), **options):
    save_json(folder / "train/a.json", coco_of([name], declared))
    image.save(folder / "train" / name, **options)
    return FrameCache(32, enabled=False).load(load_dataset([folder]).splits["train"][0]).astype(int)


GREY = Image.linear_gradient("L").resize((64, 48))


MODES = {
    "L.png": GREY,
    "P.png": GREY.convert("P"),
    "LA.png": GREY.convert("LA"),
    "RGBA.png": GREY.convert("RGBA"),
    "CMYK.jpg": GREY.convert("RGB").convert("CMYK"),
    "16.png": Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257),
    "16.tif": Image.fromarray((np.asarray(GREY).astype(np.uint16) * 257).astype(">u2")),
    "raw.png": Image.fromarray(np.asarray(GREY).astype(np.uint16) * 4 + 7000),
}


@pytest.mark.parametrize("name", MODES)
def test_image_modes(tmp_path, name):
    assert abs(pixels_of(tmp_path, MODES[name], name) - pixels_of(tmp_path, GREY.convert("RGB"), "rgb.png")).max() <= 4


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
def test_exif_rotation_follows_the_declared_size(tmp_path, name):
    stored, exif = GREY.convert("RGB").transpose(Image.Transpose.ROTATE_90), Image.Exif()
    exif[274] = 6
    upright, sideways = (pixels_of(tmp_path, GREY, "b.png"), pixels_of(tmp_path, stored, "c.png", (48, 64)))
    for declared in ((64, 48), (0, 0)):
        assert abs(pixels_of(tmp_path, stored, name, declared, exif=exif) - upright).max() <= 6
    if name != "a.tif":  # Pillow always turns a TIFF
        assert abs(pixels_of(tmp_path, stored, name, (48, 64), exif=exif) - sideways).max() <= 6
    with pytest.raises(Problem, match="rotated after"):
        pixels_of(tmp_path, stored, name)


def test_the_frame_cache_is_exact_fresh_and_optional(tmp_path, monkeypatch):
    cached = partial(FrameCache, folder=tmp_path / "cache")
    monkeypatch.setattr(images, "SPARE_BYTES", 0)
    write_split(tmp_path / "set/train")
    group = load_dataset([tmp_path / "set"]).splits["train"]
    expected = FrameCache(32, enabled=False).batch(group)
    assert cached(32).batch(group).equal(expected)
    with monkeypatch.context() as patch:
        patch.setattr(images, "decode_frame", None)
        assert cached(32).batch(group).equal(expected)

    for entry in (entries := list((tmp_path / "cache").glob("*/*"))):
        entry.write_bytes(b"cut short")
    assert len(entries) == 2 and cached(32).batch(group).equal(expected)
    save_image(group[0].path, seed=99)
    assert cached(32).batch(group).equal(FrameCache(32, enabled=False).batch(group)) and not cached(32).batch(
        group
    ).equal(expected)

    monkeypatch.setattr(images, "SPARE_BYTES", 10**18)
    assert cached(16).batch(group).shape == (2, 16, 16, 3) and not (tmp_path / "cache/frames-16").exists()
    assert "30 GB" in FrameCache(768).notes(17_210)[0] and "decoded each time" in FrameCache(768).notes(17_210)[0]


def test_the_cache_fills_while_the_caller_works_and_names_a_damaged_frame(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "SPARE_BYTES", 0)
    write_split(tmp_path / "set/train", [f"{number}.png" for number in range(7)])
    group, cache = load_dataset([tmp_path / "set"]).splits["train"], FrameCache(32, folder=tmp_path / "cache")
    monkeypatch.setattr(cache_filler, "FEW", 1)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "readers.py").write_text("raise ImportError('a file of the user, which is not to be run')")
    filler = CacheFiller(cache, group, workers=2)
    filler.check()
    assert len(cache.missing(group)) == 7  # neither has waited
    filler.process.wait()
    filler.check()
    assert not cache.missing(group) or free_bytes(tmp_path) < 15 * 10**9
    assert cache.batch(group).equal(FrameCache(32, enabled=False).batch(group))

    whole = group[3].path.read_bytes()
    group[3].path.write_bytes(whole[:200] + bytes(50) + whole[250:])
    with pytest.raises(Problem, match="3.png"):
        CacheFiller(cache, group, workers=2)  # few are missing, so it does them at once
    filler = CacheFiller(FrameCache(32, enabled=False), group, workers=2)
    filler.process.wait()
    with pytest.raises(Problem, match="3.png"):
        filler.check()


def test_all_tiles_of_a_16_bit_frame_share_one_stretch(tmp_path):
    ramp = np.tile(np.linspace(0, 1, 64), (48, 1))
    for name, pixels in (("raw", (7000 + 1020 * ramp).astype(np.uint16)), ("plain", (255 * ramp).astype(np.uint8))):
        write_split(tmp_path / name / "train", ["a.png"])
        Image.fromarray(pixels).save(tmp_path / name / "train/a.png")
    frames = (with_tiles(load_dataset([tmp_path / name]).splits["train"], 2) for name in ("raw", "plain"))
    raw, plain = (FrameCache(16, enabled=False).batch(tiles).int() for tiles in frames)
    assert (raw - plain).abs().max() <= 2
    in_detect = [pixels for pixels, _ in resized(Image.open(tmp_path / "raw/train/a.png"), 2, 16)]
    assert np.array_equal(in_detect, raw)


@pytest.mark.parametrize("size", [(64, 48), (640, 480)])
@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_an_image_keeps_its_origin_when_it_is_renamed_or_tagged(tmp_path, suffix, size):
    pixels, exif = np.random.default_rng(0).integers(256, size=(*size[::-1], 3), dtype=np.uint8), Image.Exif()
    exif[315] = "The photographer"
    save_json(tmp_path / "train.json", coco_of([f"{stem}.{suffix}" for stem in "abc"], size))
    Image.fromarray(pixels).save(tmp_path / f"a.{suffix}")
    Image.fromarray(pixels).save(tmp_path / f"b.{suffix}", exif=exif)
    pixels[:8, :8] = 0
    Image.fromarray(pixels).save(tmp_path / f"c.{suffix}")
    plain, tagged, edited = load_dataset([tmp_path]).frames()
    assert plain.origin == tagged.origin != edited.origin and plain.digest != tagged.digest
