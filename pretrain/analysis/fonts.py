"""Makes a run's name readable in a plot, whatever its script."""

import functools
import logging

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

log = logging.getLogger(__name__)

DEFAULT_FAMILY = "DejaVu Sans"


def cover_characters(figure: Figure) -> None:
    """Adds the installed fonts that a text needs. A character that none has is spelt as its code, and not as a box."""
    for text in figure.findobj(Text):
        families = {char: _family_with(char) for char in text.get_text() if not char.isascii()}
        text.set_fontfamily(list(dict.fromkeys([DEFAULT_FAMILY, *filter(None, families.values())])))
        if missing := {ord(char): f"<U+{ord(char):04X}>" for char, family in families.items() if family is None}:
            text.set_text(text.get_text().translate(missing))
            _warn_once()


@functools.cache
def _family_with(char: str) -> str | None:
    # Matplotlib's last resort has a box for every character.
    fonts = [font for font in font_manager.fontManager.ttflist if font.weight == 400 and "Last Resort" not in font.name]
    for font in sorted(fonts, key=lambda font: (font.name != DEFAULT_FAMILY, font.name)):
        if font.style == "normal" and font_manager.get_font(font.fname).get_char_index(ord(char)):
            return font.name
    return None


@functools.cache
def _warn_once() -> None:
    log.warning(
        "No installed font has some characters of these names, so the plots show their codes. Install a font that "
        "has them, such as Noto Sans CJK, and delete matplotlib's font cache in ~/.cache/matplotlib."
    )
