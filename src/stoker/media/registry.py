"""The media that Stoker knows. Each is also a format, in which a file is a row."""

from stoker.arrays import Array
from stoker.batch.field import Decoding
from stoker.formats import registry as formats
from stoker.media.image.decoding import ImageDecoder
from stoker.media.medium import Medium

MEDIA: dict[str, type[Medium]] = {}


def register(medium: type[Medium]) -> None:
    MEDIA[medium.name] = medium
    formats.register(
        formats.Format(
            medium.name,
            "item_files",
            medium.extensions,
            medium.signatures,
            keywords=(*medium.options, "classes"),
            rows=("file",),
            recognizes=medium.recognizes,
        )
    )


def medium_for(decoding: Decoding, data: Array) -> Medium:
    """Return the medium that `decoding` names, or else the one that `data` belongs to.

    Bytes that none recognizes go to the first, whose error says what is wrong with them.
    """
    if decoding.medium is not None:
        medium = MEDIA[decoding.medium]
    else:
        first, *others = MEDIA.values()
        medium = next((each for each in others if each.recognizes(data)), first)
    options = {name: value for name, value in decoding.options.items() if value is not None}
    return medium.of(**options)


register(ImageDecoder)
