"""A small colour data set: the glyphs of Noto Color Emoji, as PNG files in three splits.

Skin tones make near-copies, so all forms of one character go into one split.
"""

import zlib
from pathlib import Path

import tyro
from fontTools.ttLib import TTFont

SPLITS = ["test"] * 4 + ["validation"] + ["train"] * 15


def main(font_file: Path, out: Path, /) -> None:
    font = TTFont(font_file)
    bases = {
        ligature.LigGlyph: first
        for lookup in font["GSUB"].table.LookupList.Lookup
        for table in lookup.SubTable
        for first, ligatures in getattr(table, "ligatures", {}).items()
        for ligature in ligatures
    }
    for name, glyph in font["CBDT"].strikeData[0].items():
        directory = out / SPLITS[zlib.crc32(bases.get(name, name).encode()) % len(SPLITS)]
        directory.mkdir(parents=True, exist_ok=True)
        (directory / f"{name}.png").write_bytes(glyph.imageData)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
