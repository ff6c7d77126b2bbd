"""Sounds, videos and volumes. Each job has a table, and the Datasets that people write for it."""

import random

import numpy as np
import torch
from torch.utils import data

import stoker
from benchmarks.timing import epochs, stock

CROP, FRAMES, STEP, PATCH = 32_000, 8, 4, 96
BATCH_SIZES = {"songs": 32, "speech": 32, "commands": 64, "videos": 8, "brains": 4}


def librosa_whole(path):
    import librosa

    sound = librosa.load(path, sr=16_000)[0]
    return sound[(start := random.randrange(len(sound) - CROP)) : start + CROP]


def librosa_offset(path):
    import librosa

    return librosa.load(path, sr=16_000, offset=random.uniform(0, 17.9), duration=2)[0][:CROP]


def soundfile(path):
    import soundfile

    return torch.from_numpy(soundfile.read(path, dtype="float32")[0])


def frame_numbers(count):
    start = random.randrange(count - (FRAMES - 1) * STEP)
    return list(range(start, start + FRAMES * STEP, STEP))


def pyav(path):
    import av

    with av.open(path) as container:
        stream, frames = container.streams.video[0], []
        ticks = round(1 / (stream.average_rate * stream.time_base))
        times = [number * ticks for number in frame_numbers(stream.frames)]
        container.seek(times[0], stream=stream)
        for frame in container.decode(stream):
            if frame.pts in times:
                frames.append(frame.to_ndarray(format="rgb24"))
            if len(frames) == FRAMES:
                return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)
    raise AssertionError(path)


def torchcodec(path):
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(path, seek_mode="approximate")
    return decoder.get_frames_at(frame_numbers(len(decoder))).data


def opencv(path):
    import cv2

    capture, frames = cv2.VideoCapture(path), []
    for number in frame_numbers(int(capture.get(cv2.CAP_PROP_FRAME_COUNT))):
        capture.set(cv2.CAP_PROP_POS_FRAMES, number)
        frames.append(cv2.cvtColor(capture.read()[1], cv2.COLOR_BGR2RGB))
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)


def nibabel(path):
    import nibabel

    volume = nibabel.load(path)
    corner = [random.randint(0, size - PATCH) for size in volume.shape]
    return np.array(volume.dataobj[tuple(slice(at, at + PATCH) for at in corner)])


class Files(data.Dataset):
    def __init__(self, folder, load):
        self.paths, self.load = sorted(map(str, folder.iterdir())), load

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.load(self.paths[index])


def padded(sounds):
    return torch.nn.utils.rnn.pad_sequence(sounds, batch_first=True)


def pytorch(folder, reader, workers):
    dataset = Files(folder, globals()[reader])
    if reader == "torchcodec":
        import torchcodec  # noqa: F401 (so that a missing peer shows here, and not in a worker)
    if reader.startswith("librosa"):
        dataset[0]  # its imports take seconds, which no worker should repeat
    collate = padded if folder.name == "speech" else None
    size = BATCH_SIZES[folder.name]
    return stock(data.DataLoader(dataset, size, True, num_workers=workers, collate_fn=collate))


def file_of(source, batch, row):
    return sorted(source.iterdir())[batch["_index"][row]]


def songs(source):
    import librosa

    def check(batch):
        whole = librosa.load(file_of(source, batch, 0), sr=16_000)[0]
        assert np.allclose(batch["audio"][0], whole[batch["_origin"][0, 0] :][:CROP], atol=1e-5)

    table = stoker.open(source, rate=16_000, mono=True).crop("audio", CROP)
    return table.select([..., "_index", "_origin"]), check


def commands(source):
    def check(batch):
        expected = soundfile(file_of(source, batch, -1))
        assert torch.equal(batch["audio"][-1, : len(expected)], expected)

    return stoker.open(source, mono=True).select([..., "_index"]).pad("audio", 16_000), check


def speech(source):
    return stoker.open(source, mono=True).select([..., "_index"]).pad("audio"), commands(source)[1]


def videos(source):
    import av

    def check(batch):
        with av.open(file_of(source, batch, 0)) as container:
            frames = list(container.decode(video=0))
        for pixels, number in zip(batch["video"][0], batch["_frames"][0], strict=True):
            assert np.array_equal(
                pixels.permute(1, 2, 0), frames[number].to_ndarray(format="rgb24")
            )

    return stoker.open(source).clip("video", FRAMES, STEP).select([..., "_index", "_frames"]), check


def brains(source):
    import nibabel

    def check(batch):
        box = tuple(slice(at, at + PATCH) for at in batch["_origin"][0].tolist())
        assert np.array_equal(
            batch["data"][0], nibabel.load(file_of(source, batch, 0)).dataobj[box]
        )

    return stoker.open(source).crop("data", [PATCH] * 3).select([..., "_index", "_origin"]), check


def ours(folder):
    make, size = globals()[folder.name], BATCH_SIZES[folder.name]
    options = {"by_length": "audio"} if folder.name == "speech" else {}
    list(stoker.DataLoader(make(min(folder.iterdir()))[0], size, True, **options))  # loads kernels
    check = make(folder)[1]
    return epochs(lambda: stoker.DataLoader(make(folder)[0], size, True, **options), check)
