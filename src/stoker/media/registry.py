"""The media that Stoker knows. Each is also a format, in which a file is a row."""

from stoker.batch.field import Decoding
from stoker.errors import listing
from stoker.formats import registry as formats
from stoker.media.audio.decoding import AudioDecoder
from stoker.media.image.decoding import ImageDecoder
from stoker.media.item import Item
from stoker.media.medium import Medium
from stoker.media.video.decoding import VideoDecoder
from stoker.media.volume.decoding import VolumeDecoder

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
            rows=("file", int) if medium.has_frames else ("file",),
            minor=medium.is_minor,
            decompresses=medium.may_be_compressed,
            recognizes=lambda file: medium.recognizes(Item.of_file(file)),
            found_in=medium.found_in,
            fields=(medium.field_name or medium.name, *medium.attributes),
        )
    )


def medium_for(decoding: Decoding, item: Item | None) -> Medium:
    """Return the medium that `decoding` names, or else the one that the item belongs to.

    Options narrow the choice, so that a `rate` asks for a film's sound. An item that none
    recognizes goes to the first, whose error says what is wrong with it.
    """
    options = {name: value for name, value in decoding.options.items() if value is not None}
    if decoding.medium is not None:
        return MEDIA[decoding.medium].of(**options)
    media = [each for each in MEDIA.values() if options.keys() <= set(each.options)]
    if not media:
        raise ValueError(f"no one kind of file takes all of these options: {listing(options)}")
    first, *others = media
    chosen = next((each for each in others if item and each.recognizes(item)), first)
    if item and options and not chosen.recognizes(item):
        for other in (
            each for each in MEDIA.values() if each not in media and each.recognizes(item)
        ):
            known = f"Its options are: {listing(other.options)}."
            raise ValueError(f"{listing(options)} does not apply to {other.name}. {known}")
    return chosen.of(**options)


register(ImageDecoder)
register(VideoDecoder)  # before audio, since a film has a sound too
register(AudioDecoder)
register(VolumeDecoder)
