"""Sounds equal their libraries' full decodes, and crops equal slices of them."""

import io
import os
import struct
import sys
import threading

import av
import librosa
import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile
import soxr
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker.batch.box import Box
from stoker.media.audio import sndfile
from stoker.media.audio.decoding import AudioDecoder
from stoker.media.item_cache import ItemCache
from stoker.query import plan
from stoker.table.chain import last_step
from tests.formats.helpers import write_tar
from tests.media import files
from tests.media.files import encode_sound, read_sound, read_track, write_sound, write_video
from tests.support import same

VBR = {"global_quality": "700", "flags": "+qscale"}


def cut_without_encoding(path):
    """As `ffmpeg -ss -c copy` leaves it, with times that start below zero."""
    whole = write_sound(path.with_name("whole.ogg"), 300_000, 44_100)
    with av.open(whole) as source, av.open(path, "w") as container:
        stream = container.add_stream_from_template(source.streams.audio[0])
        for packet in [each for each in source.demux() if each.size]:
            packet.pts, packet.dts, packet.stream = packet.pts - 9000, packet.dts - 9000, stream
            container.mux(packet)
    return path


WRITERS = {
    "cut.ogg": cut_without_encoding,
    "16.wav": lambda path: write_sound(path, 30_000, 44_100, 2),
    "float.wav": lambda path: write_sound(path, 30_000, 16_000, 3, subtype="FLOAT"),
    "extensible.wav": lambda path: write_sound(path, 9000, 8000, 6, format="WAVEX"),
    "24.wav": lambda path: write_sound(path, 30_000, 48_000, 2, subtype="PCM_24"),
    "8.wav": lambda path: write_sound(path, 9001, 11_025, subtype="PCM_U8"),
    "ulaw.wav": lambda path: write_sound(path, 9000, 8000, subtype="ULAW"),
    "adpcm.wav": lambda path: write_sound(path, 9000, 8000, subtype="IMA_ADPCM"),
    "big-endian.wav": lambda path: write_sound(path, 9000, endian="BIG"),
    "16.flac": lambda path: write_sound(path, 60_000, 44_100, 2),
    "24.flac": lambda path: write_sound(path, 30_000, 22_050, subtype="PCM_24"),
    "a.aiff": lambda path: write_sound(path, 9000),
    "a.sph": lambda path: write_sound(path, 9000, format="NIST"),
    "a.ogg": lambda path: write_sound(path, 200_000, 44_100, 2),
    "32k.mp3": lambda path: encode_sound(path, "libmp3lame", 150_000, 48_000, 2, 32_000),
    "8k.mp3": lambda path: encode_sound(path, "libmp3lame", 600_000, 24_000, 2, 8000),
    "no-xing.mp3": lambda path: encode_sound(
        path, "libmp3lame", 90_000, 44_100, 1, 64_000, write_xing="0"
    ),
    "speech.opus": lambda path: encode_sound(
        path, "libopus", 700_000, 48_000, 1, 8000, {"application": "voip", "compression_level": "0"}
    ),
    "late.opus": lambda path: encode_sound(path, "libopus", 60_000, 48_000, output_ts_offset="5"),
    "rf64.wav": lambda path: write_sound(path, 9000, format="RF64"),
    "a.w64": lambda path: write_sound(path, 9000),
    "a.m4a": lambda path: encode_sound(path, "aac", 40_000, 44_100, 2, 32_000),
    "a.aac": lambda path: encode_sound(path, "aac", 20_000, 16_000),
    "vbr.mp3": lambda path: encode_sound(
        path, "libmp3lame", 90_000, 44_100, 2, None, VBR, write_xing="0"
    ),
}
THROUGH_PYAV = ("a.m4a", "a.aac", "vbr.mp3")


@pytest.fixture(scope="module", params=WRITERS)
def sound(request, tmp_path_factory):
    return WRITERS[request.param](tmp_path_factory.mktemp("sounds") / request.param)


@pytest.fixture
def decoded(monkeypatch):
    """The length of each stretch that is decoded."""
    lengths, decode = [], AudioDecoder.decode

    def counted(*arguments):
        lengths.append(len(samples := decode(*arguments)))
        return samples

    monkeypatch.setattr(AudioDecoder, "decode", counted)
    return lengths


def test_a_sound_is_its_librarys(sound):
    expected = read_track(sound) if sound.name in THROUGH_PYAV else read_sound(sound)
    tolerance = 1e-6 if sound.name == "8k.mp3" else 0
    same(torch.tensor(stoker.open(sound)[0]["audio"]), torch.tensor(expected), tolerance)
    mono = stoker.open(sound, mono=True)[0]["audio"]
    same(torch.tensor(mono), torch.tensor(librosa.to_mono(expected)), tolerance)


@pytest.mark.parametrize("options", [{}, {"rate": 22_000, "mono": True}, {"rate": 12_000}])
def test_a_crop_is_the_slice_of_the_whole(sound, options):
    table = stoker.open(sound, **options)
    whole = table[0]["audio"]
    length = whole.shape[-1]

    @settings(max_examples=4 if length > 140_000 else 10)
    @given(st.floats(0, 1), st.integers(1, 3000))
    def check(place, size):
        for start in (int(place * (length - size)), length - size - int(place * 2000)):
            start, leading = max(start, 0), whole.ndim - 1
            box = Box((*[None] * leading, range(size)), np.array([[0] * leading + [start]]))
            [crop] = plan.read_field(last_step(table), "audio", box=box)
            same(crop, whole[..., start : start + size])

    check()


@given(
    st.sampled_from([8000, 11_025, 16_000, 44_100, 48_000, 44_101]),
    st.sampled_from([8000, 16_000, 24_000, 44_100]),
    st.integers(0, 20_000),
)
def test_resampling_is_soxrs(tmp_path, source, target, frames):
    path = write_sound(tmp_path / f"{source}-{frames}.wav", frames, source, 2)
    expected = read_sound(path)
    expected = expected if source == target else soxr.resample(expected.T, source, target).T
    table = stoker.open(path, rate=target)
    same(torch.tensor(table[0]["audio"]), torch.tensor(expected), 1e-6)
    assert table.fields["audio"].rate == target


def test_a_folder_gives_labels_and_lists_whatever_the_formats(tmp_path, system):
    names = ["cat/0.wav", "cat/1.flac", "dog/2.ogg", "dog/3.wav"]
    paths = [write_sound(tmp_path / name, 900 + n, channels=2) for n, name in enumerate(names)]
    (tmp_path / "cat/transcript.txt").write_text("meow\n")
    table = stoker.open(tmp_path)
    assert repr(table.fields["audio"]) == "float32[2, ?]"
    loader = stoker.DataLoader(table, 4)
    for [batch] in (loader, loader):
        same([row.numpy() for row in batch["audio"]], list(map(read_sound, paths)))
        assert batch["label"].tolist() == [0, 0, 1, 1]
        batch["audio"][0].zero_()


@pytest.mark.parametrize("name", ["b.wav", "b.flac", "b.ogg"])
@pytest.mark.parametrize(
    ("odd", "remedy", "options"),
    [({"rate": 8000}, "rate=", {"rate": 16_000}), ({"channels": 2}, "mono=True", {"mono": True})],
)
def test_rates_and_channels_must_agree(tmp_path, name, odd, remedy, options):
    write_sound(tmp_path / "a.wav", 800), write_sound(tmp_path / name, 800, **odd)
    for table in (stoker.open(tmp_path), stoker.open(tmp_path).crop("audio", 9)):
        with pytest.raises(stoker.DataError, match=f"{name}.*{remedy}"):
            table[1]
    assert len(stoker.open(tmp_path, **options)[:]["audio"]) == 2


def test_tables_of_two_rates_are_not_chained(tmp_path):
    paths = [write_sound(tmp_path / f"{rate}.wav", 800, rate) for rate in (8000, 16_000)]
    with pytest.raises(stoker.DataError, match="16,000 Hz.*8,000 Hz.*rate="):
        stoker.concat([stoker.open(path).crop("audio", 9) for path in paths])
    assert len(stoker.concat([stoker.open(path, rate=8000) for path in paths])[:]["audio"]) == 2


def test_lengths_and_plain_wav_files_take_no_decoding(tmp_path, decoded):
    for number in range(6):
        write_sound(tmp_path / f"wav/{number}.wav", 500 + number, channels=2)
        write_sound(tmp_path / f"others/{number}.{('flac', 'ogg')[number % 2]}", 500 + number, 8000)
    padded = stoker.open(tmp_path / "others", rate=16_000).pad("audio", axis=-1)
    loader = stoker.DataLoader(padded, 2, by_length="audio")
    [batch] = stoker.DataLoader(stoker.open(tmp_path / "wav").crop("audio", 100), 6)
    assert len(loader) == 3 and batch["audio"].shape == (6, 2, 100) and not decoded
    assert [batch["audio"].shape[-1] for batch in loader] == [1010, 1006, 1002]


def test_crops_are_decoded_alone_then_kept_and_stay_the_same(tmp_path, decoded):
    for number in range(20):
        write_sound(tmp_path / f"{number}.flac", 9000, 32_000, 2, seed=number)
    table = stoker.open(tmp_path, rate=16_000, mono=True).crop("audio", 500)
    loader, epochs = stoker.DataLoader(table, 20, seed=1), []
    for lengths in ([500] * 20, [4500] * 20, []):
        decoded.clear(), loader.set_epoch(0)
        epochs.append(list(loader))
        assert decoded == lengths
    same(epochs[1:], [epochs[0]] * 2)


def test_shorts_are_kept_as_shorts(tmp_path):
    table = stoker.open(write_sound(tmp_path / "a.flac", 100_000))
    list(loader := stoker.DataLoader(table))
    assert 200_000 < ItemCache.of(loader.dataset).used < 210_000


def test_paths_bytes_and_records_are_decoded_alike(tmp_path):
    import datasets

    paths = [write_sound(tmp_path / name, 3000, 8000, 2) for name in ("a.wav", "b.flac", "c.mp3")]
    expected = list(stoker.open(paths, rate=16_000, mono=True)["audio"][:])
    blobs = [path.read_bytes() for path in paths]
    write_tar(tmp_path / "0.tar", [(f"{n}.audio", blob) for n, blob in enumerate(blobs)])
    records = [{"bytes": blob, "path": None} for blob in blobs[:2]]
    records.append({"bytes": None, "path": "c.mp3"})
    hub = datasets.Dataset.from_dict({"audio": records})
    hub = hub.cast_column("audio", datasets.Audio(16_000, num_channels=1))
    pq.write_table(hub.data.table, tmp_path / "0.parquet")
    options = {"rate": 16_000, "mono": True, "root": tmp_path}
    for table in (
        stoker.open({"audio": [path.name for path in paths]}).decode("audio", **options),
        stoker.open(tmp_path / "0.tar").decode("audio", **options),
        stoker.stream(tmp_path / "0.tar").decode("audio", **options),
        stoker.open(tmp_path / "0.parquet").decode("audio", root=tmp_path),
    ):
        same([row["audio"] for row in table], expected)
    assert stoker.open(tmp_path / "0.parquet")[0]["audio"] == records[0]
    same(stoker.open({"x": blobs}).decode("x")[1]["x"], read_sound(paths[1]))


def test_a_video_has_a_sound_and_a_container_may_have_only_that(tmp_path):
    film = write_video(tmp_path / "films/a.mp4", sound=True)
    same(stoker.open(film.parent, format="audio")[0]["audio"], read_track(film))
    same(stoker.open({"x": [str(film)]}).decode("x", mono=True)[0]["x"], read_track(film)[0])
    write_sound(film.parent / "b.wav", 9)
    assert len(stoker.open(film.parent, format="audio")) == 2
    alone = encode_sound(tmp_path / "b.mp4", "aac", 5000, 16_000)
    same(stoker.open(alone)[0]["audio"], read_track(alone))
    with pytest.raises(stoker.DataError, match="c.mp4.*no sound"):
        stoker.open(write_video(tmp_path / "c.mp4"), format="audio")


@pytest.mark.parametrize(
    "name",
    ["16.wav", "24.wav", "16.flac", "a.aiff", "a.sph", "a.w64", "rf64.wav", "a.ogg", "32k.mp3"],
)
def test_a_truncated_sound_is_no_shorter_one(tmp_path, name):
    good = WRITERS[name](tmp_path / name)
    (bad := tmp_path / f"bad-{name}").write_bytes(good.read_bytes()[: good.stat().st_size // 2])
    table = stoker.open([good, bad])
    with pytest.raises(stoker.DataError, match=f"bad-{name}, row 0, field 'audio'.*truncated"):
        table[:]
    [batch] = stoker.DataLoader(table, 2, on_error="replace")
    same(batch["audio"][1].numpy(), read_sound(good))


@pytest.mark.parametrize("name", ["a.ogg", "32k.mp3", "speech.opus"])
def test_a_crop_near_a_hole_is_right_or_an_error(tmp_path, name):
    whole = stoker.open(path := WRITERS[name](tmp_path / name))[0]["audio"]
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 600] = bytes(600)
    (bad := tmp_path / f"bad-{name}").write_bytes(data)
    crops, errors = stoker.open(bad).crop("audio", 9000, stride=whole.shape[1] // 9), 0
    for number in range(len(crops)):
        try:
            row = crops.select([..., "_origin"])[number]
        except stoker.DataError as error:
            errors += "damaged" in str(error)
        else:
            same(row["audio"], whole[:, row["_origin"][0] :][:, :9000])
    assert errors


def test_the_noise_in_the_pauses_of_opus_is_the_same_in_a_crop(tmp_path, monkeypatch):
    speech = files.voice(1_100_000, 48_000)
    speech[100_000:] *= 0.001
    monkeypatch.setattr(files, "voice", lambda *_: speech)
    options = {"application": "voip", "dtx": "1", "compression_level": "0"}
    table = stoker.open(encode_sound(tmp_path / "a.opus", "libopus", 0, 48_000, 1, 12_000, options))
    crops, whole = (
        table.crop("audio", 999, stride=333_333).select([..., "_origin"]),
        table[0]["audio"],
    )
    for row in crops:
        same(row["audio"], whole[:, row["_origin"][0] :][:, :999])


def test_a_second_decode_keeps_the_options_of_the_first(tmp_path):
    table = stoker.open(write_sound(tmp_path / "a.wav", 800, channels=2), rate=8000)
    assert table.decode("audio", mono=True)[0]["audio"].shape == (400,)


def test_time_is_the_axis_that_varies_also_after_map(tmp_path):
    for number in range(4):
        write_sound(tmp_path / f"{number}.wav", 500 + number, channels=2)
    table = stoker.open(tmp_path).map(dict)
    assert len(stoker.DataLoader(table, by_length="audio", max_tokens=1100)) == 2
    assert table.crop("audio", 9)[:]["audio"].shape == (4, 2, 9)
    with pytest.raises(ValueError, match="channels.*axis=-1"):
        stoker.open(tmp_path).pad("audio", 16_000)


def test_batches_by_length_replace_a_bad_file_within_their_limit(tmp_path):
    for number in range(7):
        write_sound(tmp_path / f"{number}.wav", 100 * (number + 1))
    (tmp_path / "3.wav").write_bytes(b"RIFF")
    padded = stoker.open(tmp_path, mono=True).pad("audio")
    with pytest.raises(stoker.DataError, match="3.wav"):
        len(stoker.DataLoader(padded, by_length="audio", max_tokens=1400))
    batches = list(
        stoker.DataLoader(padded, by_length="audio", max_tokens=1400, on_error="replace")
    )
    assert sum(len(batch["audio"]) for batch in batches) == 7
    assert max(batch["audio"].numel() for batch in batches) <= 1400


def test_durations_fill_a_batch_to_its_limit():
    table = stoker.open({"duration": np.full(32, 0.25)})
    assert len(stoker.DataLoader(table, by_length="duration", max_tokens=4)) == 2


def test_a_wav_file_that_was_written_to_a_pipe_runs_to_its_end(tmp_path):
    data = bytearray(write_sound(path := tmp_path / "a.wav", 500).read_bytes())
    expected = read_sound(path)
    data[4:8] = data[40:44] = b"\xff" * 4
    (piped := tmp_path / "piped.wav").write_bytes(data)
    same(stoker.open(piped)[0]["audio"], expected)


def test_an_absurd_length_is_refused(tmp_path):
    data = bytearray(write_sound(path := tmp_path / "a.flac", 500).read_bytes())
    data[21:26] = struct.pack(">BI", data[21] | 15, 0)
    path.write_bytes(data)
    with pytest.raises(stoker.DataError, match="a.flac.*over the limit"):
        stoker.open(path)[0]


@pytest.mark.parametrize(("module", "extra"), [("soundfile", "audio"), ("av", "video")])
def test_a_missing_extra_is_named(tmp_path, monkeypatch, module, extra):
    path = WRITERS[name := "a.ogg" if extra == "audio" else "a.m4a"](tmp_path / name)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=rf"stoker\[{extra}\]"):
        stoker.open(path)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.posix
def test_a_fork_waits_until_no_sound_is_being_opened(tmp_path, monkeypatch):
    path = write_sound(tmp_path / "a.ogg", 500)
    is_inside, has_forked = threading.Event(), threading.Event()

    class Slow(io.BytesIO):
        def readinto(self, buffer):
            if not is_inside.is_set():
                is_inside.set(), has_forked.wait(0.3)
            return super().readinto(buffer)

    original = soundfile.SoundFile
    monkeypatch.setattr(soundfile, "SoundFile", lambda _: original(Slow(path.read_bytes())))
    (thread := threading.Thread(target=stoker.open, args=[path])).start()
    is_inside.wait()
    if not (child := os.fork()):
        os._exit(original._sf_error_lock.locked() or not sndfile._opening.acquire(timeout=5))
    has_forked.set(), thread.join()
    assert os.waitpid(child, 0)[1] == 0
