"""A font for a text in any script. Pillow's own has Latin letters alone."""

from functools import cache, lru_cache

from PIL import ImageFont

from runtime.cli import say

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


@cache
def font_file(letters: frozenset[str]) -> str | None:
    """Find a font with all these letters: matplotlib's DejaVu Sans, or else one of the system's."""
    from matplotlib import font_manager  # takes a second, and Latin names do without it

    files = [str(font_manager.findfont("DejaVu Sans"))]
    files += sorted(font_manager.findSystemFonts(), key=lambda file: ("Regular" not in file, file))
    for file in files:
        try:
            font = font_manager.get_font(file)
        except (OSError, RuntimeError):  # not every file of a system's can be read
            continue
        if font.scalable and all(font.get_char_index(ord(letter)) for letter in letters):
            return file
    shown = ascii("".join(sorted(letters)))
    say(f"note: no installed font has {shown}, so pictures show these codes; try installing Noto")
    return None


def unusual_letters(text: str) -> frozenset[str]:
    return frozenset(letter for letter in text if not letter.isascii())


@lru_cache(maxsize=4096)
def drawable(text: str, size: int) -> tuple[str, Font]:
    """The text on one line, and its font. What no font has is spelt as \\u8eca."""
    text = " ".join(text.split())
    file = None if text.isascii() else font_file(unusual_letters(text))
    if file is None:
        text = text.encode("ascii", "backslashreplace").decode()
    return text, load_font(file, size)


@cache
def load_font(file: str | None, size: int) -> Font:
    return ImageFont.truetype(file, size) if file else ImageFont.load_default(size)


def for_plots(text: str) -> str:
    """Make a text drawable by matplotlib, which tries each font in its list of families."""
    from matplotlib import font_manager, rcParams

    text, _ = drawable(text, 14)
    file = None if text.isascii() else font_file(unusual_letters(text))
    family = font_manager.get_font(file).family_name if file else None
    if file and family not in rcParams["font.family"]:
        font_manager.fontManager.addfont(file)
        rcParams["font.family"] = [*rcParams["font.family"], family]
    return text
