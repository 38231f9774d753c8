"""A font for a text in any script."""

from contextlib import suppress
from functools import cache

from matplotlib import font_manager, rcParams
from PIL import ImageFont

from runtime.cli import say

load_font = cache(ImageFont.truetype)


@cache
def font_file(letters: frozenset[str]) -> str | None:
    """Find a font with all these letters: matplotlib's DejaVu Sans, or else one of the system's."""
    system = font_manager.findSystemFonts() if letters else []  # ASCII needs no search
    files = sorted(system, key=lambda file: ("Regular" not in file, file))
    for file in [str(font_manager.findfont("DejaVu Sans")), *files]:
        with suppress(OSError, RuntimeError):  # not every file of a system's can be read
            font = font_manager.get_font(file)
            if font.scalable and all(font.get_char_index(ord(letter)) for letter in letters):
                return file
    shown = ascii("".join(sorted(letters)))
    say(f"note: no installed font has {shown}, so pictures show these codes; try installing Noto")
    return None


def drawable(text: str) -> tuple[str, str]:
    """The text on one line, and its font's file. What no font has is spelt as \\u8eca."""
    text = " ".join(text.split())
    file = font_file(frozenset(letter for letter in text if not letter.isascii()))
    return (text, file) if file else drawable(text.encode("ascii", "backslashreplace").decode())


def for_plots(text: str) -> str:
    """Make a text drawable by matplotlib, which tries each font in its list of families."""
    text, file = drawable(text)
    family = font_manager.get_font(file).family_name
    if family not in rcParams["font.family"]:
        font_manager.fontManager.addfont(file)
        rcParams["font.family"] = [*rcParams["font.family"], family]
    return text
