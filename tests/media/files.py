"""Writes sounds, videos and volumes, and reads them whole with their own libraries."""

from fractions import Fraction

import av
import nibabel
import numpy as np
import soundfile


def voice(frames, rate=16_000, channels=1, seed=0):
    """Gliding tones with pauses and some noise, as [frames, channels]."""
    rng, time = np.random.default_rng(seed), np.arange(frames)[:, None] / rate
    tones = np.sin(2 * np.pi * rng.uniform(150, 400, channels) * time + 20 * np.sin(3 * time))
    noise = rng.standard_normal(tones.shape) * np.abs(np.sin(5 * time))
    return (0.3 * tones * (np.sin(2 * time) > -0.3) + 0.03 * noise).astype("f4")


def write_sound(path, frames, rate=16_000, channels=1, seed=0, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, voice(frames, rate, channels, seed), rate, **options)
    return path


def encode_sound(path, codec, frames, rate, channels=1, bit_rate=None, options=None, **muxer):
    """Through FFmpeg's encoders, which have more settings than soundfile's."""
    layout = ("mono", "stereo")[channels - 1]
    with av.open(path, "w", options=muxer) as container:
        stream = container.add_stream(codec, rate, options or {}, layout=layout)
        stream.bit_rate = bit_rate or stream.bit_rate or 0
        _mux_sound(container, stream, voice(frames, rate, channels))
    return path


def _mux_sound(container, stream, samples):
    frame = av.AudioFrame.from_ndarray(samples.T.copy(), "fltp", stream.layout.name)
    frame.sample_rate, frame.pts = stream.rate, 0
    container.mux([*stream.encode(frame), *stream.encode()])


def read_sound(path):
    return soundfile.read(path, dtype="float32", always_2d=True)[0].T


def read_track(path):
    with av.open(path) as container:
        return np.concatenate([frame.to_ndarray() for frame in container.decode(audio=0)], 1)


def write_video(
    path,
    frames=40,
    size=(32, 48),
    codec="libx264",
    options=None,
    times=None,
    rotation=None,
    tags=None,
    sound=False,
    seed=0,
    **muxer,
):
    """A scene that pans, so that frames differ and are predicted. `times` are in 1/25 s."""
    path.parent.mkdir(parents=True, exist_ok=True)
    height, width = size
    coarse = np.random.default_rng(seed).integers(0, 256, (height, width + frames, 3), np.uint8)
    scene = coarse.repeat(4, 0).repeat(4, 1)
    with av.open(path, "w", options=muxer) as container:
        settings = {"g": "12"} | (options or {})
        stream = container.add_stream(codec, 25, settings, width=width, height=height)
        stream.codec_context.thread_count = 1
        for name, value in (tags or {}).items():
            setattr(stream.codec_context, name, value)
        if rotation is not None:
            stream.set_display_rotation(*rotation)
        if sound:
            _mux_sound(container, container.add_stream("aac", 16_000, layout="mono"), voice(8000))
        for number, time in enumerate(times or range(frames)):
            frame = av.VideoFrame.from_ndarray(scene[:height, number:][:, :width].copy(), "rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def remux(source, path, retime, first=0):
    """Copy the packets from `first` on, after `retime` has changed each in place."""
    with av.open(source) as given, av.open(path, "w") as container:
        stream = container.add_stream_from_template(given.streams.video[0])
        for packet in [each for each in given.demux(video=0) if each.size][first:]:
            retime(packet)
            packet.stream = stream
            container.mux(packet)
    return path


def read_video(path):
    with av.open(path) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    return np.stack(frames).transpose(0, 3, 1, 2)


def write_volume(path, voxels, affine=None, kind=nibabel.Nifti1Image, scale=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    header = kind.header_class(endianness=">" if voxels.dtype.byteorder == ">" else "<")
    image = kind(voxels, np.eye(4) if affine is None else affine, header, dtype=voxels.dtype)
    if scale:
        image.header.set_slope_inter(*scale)
    nibabel.save(image, path)
    return path


def read_volume(path):
    return np.asarray(nibabel.load(path).dataobj)
