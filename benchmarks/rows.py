"""What is compared with what. Every figure is a rate, so a ratio above 1 means Stoker is faster."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Run:
    """`function` is "module.name", and is called with the workload's folder and `arguments`."""

    workload: str
    function: str
    arguments: tuple = ()
    key: str = "rate"
    helped: bool = False  # with glibc told to keep its pages, as every baseline is


@dataclass(frozen=True)
class Row:
    """Stoker against the best of `baselines`. A peer that is not installed is left out."""

    title: str
    ours: Run
    against: str
    baselines: tuple[Run, ...]
    target: float | None = None


def stock(workload, function, *arguments):
    return tuple(Run(workload, function, (*arguments, workers), helped=True) for workers in (0, 2))


def peer(workload, function, *arguments, key="rate"):
    return (Run(workload, function, arguments, key, helped=True),)


def fragments(name, key):
    return Run("fragments", "fragments.ours", (name,), key)


def whole(name, key):
    return peer("fragments", "fragments.whole", f"{name}.h5", key=key)


def pair(title, function, key, against, other, target):
    """Both sides take turns in one process."""
    ours, theirs = Run("fragments", function, key=key), Run("fragments", function, key=other)
    return Row(title, ours, against, (theirs,), target)


def remote_photos(kind, key):
    return Run("photos", "remote.photos", (kind,), key)


def limit(title, ours, function):
    return Row(title, ours, "the limit", peer(ours.workload, f"limits.{function}"))


def sentences(suffix, way, key):
    return Run("sentences", "sentences.ours", (suffix, way), key)


def medium(title, workload, reader, against, first, later):
    return [
        Row(
            f"media: {title}, {key}",
            Run(workload, "media.ours", key=key),
            against,
            stock(workload, "media.pytorch", reader),
            target,
        )
        for key, target in (("first", first), ("later", later))
    ]


def pipeline(title, workload, name, first, later, workers=0):
    """The rows for the first and for later epochs of an image pipeline."""
    baselines = stock(workload, "pipelines.pytorch", name)
    return [
        Row(
            f"{title}, {key}",
            Run(workload, "pipelines.ours", (name, workers), key),
            "stock",
            baselines,
            target,
        )
        for key, target in (("first", first), ("later", later))
    ]


def own(title, workload, name, first, later, workers=0):
    """Return rows that compare Stoker and PyTorch on a user's Dataset, with equal arguments."""
    baseline = peer(workload, "own_datasets.pytorch", name, workers)
    return [
        Row(
            f"own class: {title}, {key}",
            Run(workload, "own_datasets.ours", (name, workers), key),
            "same arguments",
            baseline,
            target,
        )
        for key, target in (("first", first), ("later", later))
    ]


def nothing_to_gain(title, name):
    ours, theirs = (
        Run("nothing", "nothing_to_gain.compare", (name,), key) for key in ("stoker", "torch")
    )
    return Row(f"nothing to gain: {title}", ours, "same arguments", (theirs,), 0.7)


def archives(kind):
    def run(name):
        return Run(f"packed_{kind}", "downloads.images", (name,), "first")

    return [
        Row(f"downloads: {kind} in {title}, first", run(name), "the folder", (run("folder"),), 0.9)
        for name, title in (
            ("stored.zip", "a stored zip"),
            ("deflated.zip", "a deflated zip"),
            ("plain.tar", "a tar"),
        )
    ]


def download(title, workload, name, against, first=None, later=None, arguments=()):
    baselines = stock(workload, f"downloads.{name}_pytorch")
    return [
        Row(
            f"downloads: {title}, {key}",
            Run(workload, f"downloads.{name}", arguments, key),
            against,
            baselines,
            target,
        )
        for key, target in (("first", first), ("later", later))
    ]


GATHER = peer("fragments", "fragments.gather")
COMPRESSED = ("gzip_row", "lzf_64", "gzip_auto")
PLAIN, BZ2 = (stock("sentences", "sentences.pytorch", suffix) for suffix in (".jsonl", ".bz2"))
EMBEDDINGS = Run("embeddings", "fragments.embeddings", key="later")
CIFAR = Run("cifar", "images.cifar", key="later")
TENSORS = Run("tensors", "images.tensors", key="later")
FIRST_PHOTOS = Run("photos", "images.photos", key="first")
DOCUMENTS = stock("documents", "tables.documents_pytorch")

ROWS = [
    Row("fragments, contiguous HDF5", fragments("contiguous.h5", "later"), "gather", GATHER, 1),
    Row(
        "fragments, contiguous HDF5",
        fragments("contiguous.h5", "later"),
        "stock",
        stock("fragments", "fragments.pytorch", "contiguous.h5"),
    ),
    Row("fragments, .npy", fragments("images.npy", "later"), "gather", GATHER, 1),
    Row(
        "fragments, gzip_row, first epoch",
        fragments("gzip_row.h5", "first"),
        "stock",
        stock("fragments", "fragments.pytorch", "gzip_row.h5"),
        5,
    ),
    *(
        Row(
            f"fragments, {n}, first epoch",
            fragments(f"{n}.h5", "first"),
            "h5py [:]",
            whole(n, "rows"),
            1 / 0.7,
        )
        for n in COMPRESSED[1:]
    ),
    *(
        Row(f"fragments, {n}, later epochs", fragments(f"{n}.h5", "later"), "gather", GATHER, 0.9)
        for n in COMPRESSED
    ),
    *(
        Row(
            f"a random tenth of {n}",
            Run("fragments", "fragments.tenth", (f"{n}.h5",)),
            "h5py [:]",
            whole(n, "rate"),
            5 if n == "gzip_row" else 1 / 0.7,
        )
        for n in COMPRESSED
    ),
    Row(
        "fragments, cold page cache",
        Run("fragments", "fragments.cold"),
        "16 threads of pread",
        peer("fragments", "fragments.cold_threads"),
        2,
    ),
    Row(
        "embeddings",
        EMBEDDINGS,
        "stock",
        stock("embeddings", "fragments.embeddings_pytorch"),
        3.5,
    ),
    Row(
        "TensorDataset",
        Run("fragments", "fragments.tensor_dataset", key="later"),
        "gather",
        GATHER,
        0.9,
    ),
    Row(
        "CIFAR-10, augmented",
        CIFAR,
        "stock",
        stock("cifar", "images.cifar_pytorch"),
        60,
    ),
    Row(
        "tensors, first epoch",
        Run("tensors", "images.tensors", key="first"),
        "stock",
        stock("tensors", "images.tensors_pytorch"),
        15,
    ),
    Row(
        "tensors, later epochs",
        TENSORS,
        "whole batches",
        stock("batches", "images.whole_batches"),
        1,
    ),
    *own("torch.load", "tensors", "SavedTensors", 7, 8),
    *own("contiguous HDF5", "fragments", "contiguous", 20, 20),
    *own("LZF HDF5", "fragments", "lzf_64", 40, 100),
    *own("HDF5 opened each time", "fragments", "Hdf5OpenedEachTime", 25, 25),
    *own("embeddings with a collate_fn", "embeddings", "Embeddings", 25, 25),
    *own("images in an array", "fragments", "ArrayImages", 40, 40),
    *own("listed photos", "photos", "ListedPhotos", 2, 15),
    *own("listed photos with rotation and jitter", "photos", "augmented", 2, 8),
    *own("the same on 2 workers", "photos", "augmented", 1.5, 5, workers=2),
    *own("rows of a frame", "arrays", "FrameRows", 50, 100),
    *own("pairs of tensors", "arrays", "Pairs", 5, 5),
    *own("windows of a series", "arrays", "Windows", 5, 5),
    *own("np.load", "arrays", "SavedArrays", 3, 3),
    *own("words", "arrays", "Words", 0.95, 0.95),
    *own("words on 2 workers", "arrays", "Words", 0.95, 0.95, workers=2),
    nothing_to_gain("`next(iter(loader))` at each step", "one_batch_a_step"),
    nothing_to_gain("a new loader for each 4 batches", "new_loaders"),
    nothing_to_gain("150 rows an epoch", "short_epochs"),
    nothing_to_gain("1,000 small `TensorDataset`s", "many_members"),
    nothing_to_gain("a `collate_fn` with a call for each token", "helper_in_collate"),
    *pipeline("CIFAR-10: crop, flip, rotation, jitter", "cifar", "small jitter", 30, 30),
    *pipeline("CIFAR-10: crop, flip, AutoAugment", "cifar", "small policy", 30, 30),
    *pipeline("small JPEGs: crop, flip", "thumbnails", "small", 4, 50),
    *pipeline("photos: resized crop, flip", "photos", "crop", 3.3, 10),
    *pipeline("photos: resize, centre crop", "photos", "evaluation", 2.5, 25),
    *pipeline("photos: resized crop, flip, jitter", "photos", "jitter", 3, 8),
    *pipeline("photos: resize, flip, rotation, jitter", "photos", "rotation", 3, 10),
    *pipeline("photos: torchvision's recipe, 2 workers", "photos", "recipe", 2.2, 4, workers=2),
    *pipeline("photos: timm's RandAugment", "photos", "timm", 2, 4),
    *pipeline("photos: a Lambda, 2 workers", "photos", "lambda", 1.8, 4, workers=2),
    Row(
        "photos, first epoch", FIRST_PHOTOS, "mlx-data, uint8", peer("photos", "images.photos_mlx")
    ),
    Row("photos, first epoch", FIRST_PHOTOS, "SPDL, uint8", peer("photos", "images.photos_spdl")),
    Row("sentences, plain, first epoch", sentences(".jsonl", "table", "first"), "stock", PLAIN, 3),
    Row("sentences, bz2, first epoch", sentences(".bz2", "table", "first"), "stock", BZ2, 7),
    Row("sentences, later epochs", sentences(".jsonl", "table", "later"), "stock", PLAIN, 30),
    Row(
        "sentences, tokens shuffled in Python",
        sentences(".jsonl", "tokens", "later"),
        "stock",
        PLAIN,
    ),
    Row("sentences, plain stream", sentences(".jsonl", "stream", "first"), "stock", PLAIN, 3),
    Row("sentences, bz2 stream", sentences(".bz2", "stream", "first"), "stock", BZ2, 3),
    Row(
        "sentences, plain stream",
        sentences(".jsonl", "stream", "first"),
        "HF datasets",
        peer("sentences", "sentences.hugging_face", ".jsonl"),
    ),
    Row(
        "episodes",
        Run("episodes", "windows.episodes", key="later"),
        "stock",
        stock("episodes", "windows.episodes_pytorch"),
        5,
    ),
    Row(
        "gzip patches, first epoch",
        Run("volumes", "windows.patches", key="first"),
        "stock",
        stock("volumes", "windows.patches_pytorch"),
        2,
    ),
    Row(
        "tokens",
        Run("tokens", "windows.tokens", key="later"),
        "stock",
        stock("tokens", "windows.tokens_pytorch"),
        5,
    ),
    pair("a loop with 5 ms steps", "fragments.training", "fed", "a ready batch", "ready", 0.9),
    pair(
        "process start to first batch",
        "fragments.start_up",
        "stoker",
        "import torch",
        "torch",
        1 / 1.5,
    ),
    pair(
        "sharded, state saved at every step",
        "fragments.checkpointing",
        "saving",
        "neither",
        "plain",
        0.95,
    ),
    pair(
        "first batch on resuming at 90%",
        "fragments.checkpointing",
        "resuming",
        "starting",
        "starting",
        1,
    ),
    pair("one rank of 1,024", "fragments.checkpointing", "of 1024", "the only rank", "of 1", None),
    Row(
        "two ranks together",
        Run("fragments", "fragments.two_ranks"),
        "one rank",
        (fragments("contiguous.h5", "later"),),
    ),
    *(
        Row(
            f"tables: 200 columns of {title}, stacked",
            Run("columns", "tables.columns", (kind,), "later"),
            "gather",
            peer("columns", "tables.columns_gather"),
            0.9,
        )
        for title, kind in (("Parquet", "parquet"), ("a pandas frame", "frame"))
    ),
    Row(
        "tables: Hugging Face token ids, padded",
        Run("documents", "tables.documents", key="later"),
        "stock",
        DOCUMENTS,
        10,
    ),
    Row(
        "tables: the same, with only the import changed",
        Run("documents", "tables.documents_unchanged", key="later"),
        "stock",
        DOCUMENTS,
    ),
    Row(
        "tables: Zarr, first epoch",
        Run("stores", "tables.store", key="first"),
        "zarr's `[:]`",
        peer("stores", "tables.store_whole"),
        1 / 0.7,
    ),
    Row(
        "tables: Zarr, later epochs",
        Run("stores", "tables.store", key="later"),
        "gather",
        peer("stores", "tables.store_gather"),
        0.9,
    ),
    *(
        Row(
            f"tables: sparse h5ad, {key}",
            Run("cells", "tables.cells", key=key),
            "anndata, backed",
            stock("cells", "tables.cells_anndata"),
            8,
        )
        for key in ("first", "later")
    ),
    Row(
        "language: documents packed whole to 2,048",
        Run("documents", "language.packed", key="later"),
        "stock",
        stock("documents", "language.packed_pytorch"),
        10,
    ),
    Row(
        "language: a mixture of three token files",
        Run("tokens", "language.mixture", key="mixed"),
        "one file alone",
        (Run("tokens", "language.mixture", key="alone"),),
        0.8,
    ),
    pair(
        "bucket: fragments as .npy, first",
        "remote.fragments",
        "first",
        "downloading it",
        "download",
        0.6,
    ),
    pair("bucket: fragments as .npy, later", "remote.fragments", "later", "local", "local", 0.9),
    *(
        Row(
            f"bucket: {kind}, first",
            remote_photos(kind, "remote"),
            "local",
            (remote_photos(kind, "local"),),
            0.7,
        )
        for kind in ("photos", "shards")
    ),
    *(
        Row(
            f"bucket: {kind}, first, beside a peer",
            remote_photos(kind, "remote"),
            name,
            tuple(Run("photos", "remote.peer", (name, n), helped=True) for n in workers),
            1,
        )
        for kind, name, workers in (
            ("photos", "s3torchconnector", (16,)),
            ("shards", "webdataset", (2,)),
        )
    ),
    *medium("2 s crops of FLAC", "songs", "librosa_whole", "librosa.load, then a slice", 8, 60),
    *medium("2 s crops of FLAC", "songs", "librosa_offset", "librosa.load(offset=)", 1.3, 15),
    *medium("whole FLAC files, padded", "speech", "soundfile", "soundfile.read", 0.95, 10),
    *medium("WAV files of 1 s", "commands", "soundfile", "soundfile.read", 2.5, 10),
    *medium("clips from H.264", "videos", "pyav", "PyAV with a seek", 1.2, 1.2),
    *medium("clips from H.264", "videos", "torchcodec", "torchcodec", 1.2, 1.2),
    *medium("clips from H.264", "videos", "opencv", "OpenCV, setting each frame", 6, 6),
    *medium("patches of .nii.gz", "brains", "nibabel", "nibabel's dataobj", 2, 20),
    *archives("photos"),
    *archives("thumbnails"),
    *download("COCO with the detection recipe", "coco", "coco", "CocoDetection", 1.5, 4),
    *download("albumentations on 2 workers", "photos", "albumentations", "stock", arguments=(2,)),
    *download("thumbnails in an LMDB", "packed_thumbnails", "database", "stock"),
    limit("fragments, contiguous HDF5", fragments("contiguous.h5", "later"), "fragments"),
    limit("embeddings", EMBEDDINGS, "embeddings"),
    limit("CIFAR-10, augmented", CIFAR, "cifar"),
    limit("tensors, later epochs", TENSORS, "tensors"),
    limit("photos, first epoch", FIRST_PHOTOS, "photos"),
]
