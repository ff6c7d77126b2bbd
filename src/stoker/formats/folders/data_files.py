"""Chooses the data among all the files of a folder."""

import functools
import os
from collections import Counter

from stoker.codecs.foreign import HEAD, what_it_is
from stoker.errors import DataError, listing
from stoker.formats import registry
from stoker.formats.registry import Format
from stoker.runtime.notices import log
from stoker.storage.files import File

_SAMPLE_FORMATS = ("pt", "npy", "npz", "tar")  # these, and media, may have labels beside them
_LABEL_FORMATS = ("csv", "jsonl", "text")
_DOCUMENTS = tuple(
    f"/{name}{extension}"
    for name in ("readme", "license", "licence", "copying", "citation", "changelog")
    for extension in ("", ".txt", ".md", ".rst")
) + tuple(  # what the Hugging Face Hub and Kaggle put beside a dataset
    f"/{name}.json" for name in ("dataset_info", "dataset_infos", "dataset-metadata")
)
_COMPANIONS = {  # the extensions of what lies beside data
    *(".md", ".rst", ".pdf", ".html", ".docx", ".bib", ".log"),
    *(".xml", ".yaml", ".yml", ".toml", ".ini", ".cfg"),
    *(".py", ".ipynb", ".sh", ".sql"),
    *(".crc", ".md5", ".sha1", ".sha256", ".idx", ".index"),
    *(".lock", ".bak", ".tmp", ".zip"),
}


def data_files(files: list[str], form: Format | None, folder: str) -> list[str]:
    """Return the files of one format. If no extension tells, those of unknown ones are taken."""
    files, names = _without_documents(files, _format_names(files))
    if form is not None and form.name == "bytes":
        return files
    counts = Counter(name for name in names if name and not registry.FORMATS[name].minor)
    if form is not None:
        wanted = form.name
        names = [wanted if name in form.found_in else name for name in names]
    elif chosen_among := _with_minor_media(counts, names):
        wanted = _main_format(chosen_among, folder)
    else:
        wanted = _minor_format(files, names, folder)
    if wanted not in names:
        others = [path for path, name in zip(files, names, strict=True) if name not in counts]
        if wanted != "raw":
            return others
        not_data = {".txt", *_COMPANIONS}
        if others := [path for path in others if _extension(path) not in not_data]:
            return others
        wanted = "npy"  # what `np.memmap` and `tofile` write is often named so
    chosen = [path for path, name in zip(files, names, strict=True) if name == wanted]
    if form is None and len(chosen) < len(files):
        _refuse_side_files(files, names, wanted, folder)
    if wanted == "jsonl":
        _refuse_json_beside_lines(chosen, folder)
    if chosen and wanted in (*_LABEL_FORMATS, "tar"):
        _refuse_duplicates(chosen, folder)
    return chosen


def _format_names(files: list[str]) -> list[str | None]:
    """Name each file's format by its extension, with one lookup for each known extension."""

    def name_of(path: str) -> str | None:
        form = registry.by_extension(path)
        return form.name if form else None

    of_ending = functools.cache(name_of)
    return [of_ending(path[path.rfind(".") :]) or name_of(path) for path in files]


def _without_documents(
    files: list[str], names: list[str | None]
) -> tuple[list[str], list[str | None]]:
    if not {None, "text", "jsonl"} & set(names):
        return files, names
    plain = (path.lower().replace(os.sep, "/") for path in files)
    kept = [n for n, path in enumerate(plain) if not path.endswith(_DOCUMENTS)]
    return [files[n] for n in kept], [names[n] for n in kept]


def _is_minor_medium(name: str | None) -> bool:
    return name is not None and registry.FORMATS[name].minor and registry.FORMATS[name].is_medium


def _with_minor_media(counts: Counter[str], names: list[str | None]) -> Counter[str]:
    """Add sounds, videos and volumes to the candidates, if only fewer labels lie beside them.

    Beside other data they are what that was made from, or examples of it.
    """
    found = Counter(name for name in names if name)
    media = Counter({name: count for name, count in found.items() if _is_minor_medium(name)})
    has_other_data = bool(found.keys() - {*media, *_LABEL_FORMATS})
    most = max(media.values(), default=0)
    are_few = (bool(counts) and most < max(counts.total(), 2)) or 2 * most < found["text"]
    return counts if has_other_data or are_few else media + counts


def _main_format(counts: Counter[str], folder: str) -> str:
    """Choose a folder's format. The only mixture allowed is samples with tables of labels."""
    name = counts.most_common(1)[0][0]
    if len(counts) > 1:
        summary = listing(f"{count} {name}" for name, count in counts.most_common())
        are_samples = name in _SAMPLE_FORMATS or registry.FORMATS[name].is_medium
        if not are_samples or counts.keys() - {name, *_LABEL_FORMATS}:
            message = f"the folder holds files of several formats ({summary})."
            raise DataError(f"{message} Choose with a glob, or with format=.", folder)
        log.warning("%s holds %s files. Only the %s files are read.", folder, summary, name)
    return name


def _minor_format(files: list[str], names: list[str | None], folder: str) -> str:
    """Choose among minor formats. Text gives way, and what its first file holds decides."""
    counts = Counter(
        name for name in names if name and name != "text" and not _is_minor_medium(name)
    )
    if counts:
        return _main_format(counts, folder)
    return registry.of_path(files[names.index("text")]).name if "text" in names else ""


def _refuse_side_files(files: list[str], names: list[str | None], wanted: str, folder: str) -> None:
    """Raise if the chosen files only describe the folder's data, as transcripts do its sounds."""
    chosen, are_labels = names.count(wanted), wanted in _LABEL_FORMATS
    others = [
        path
        for path, name in zip(files, names, strict=True)
        if name is None or (name != wanted and (are_labels or _is_minor_medium(name)))
    ]
    counts = Counter(_extension(path) for path in others)
    for extension, count in counts.most_common():
        if not extension or extension in _COMPANIONS:
            continue
        # Samples may have an annotation or two each, and a table a tokenizer's two text files.
        if not are_labels:
            enough = 2 * chosen + 2
        elif (known := registry.by_extension(extension)) and not _is_minor_medium(known.name):
            enough = max(chosen, 3)
        else:
            enough = max(chosen, 1 if wanted == "text" else 2)
        if count >= enough:
            first = next(path for path in others if _extension(path) == extension)
            kind = what_it_is(File(first).head(HEAD))
            raise DataError(
                f"the folder's {count:,} {extension} files would be left out, and only its "
                f"{chosen:,} of the format {wanted} be read. Choose with a glob, or with format=."
                + (f" As for {os.path.basename(first)}, {kind}" if kind else ""),
                folder,
            )


def _refuse_json_beside_lines(files: list[str], folder: str) -> None:
    """Raise if a document such as "stats.json" would add a row to those of JSON Lines files."""
    documents = [os.path.basename(path) for path in files if path.endswith(".json")]
    if documents and any(_extension(path).startswith((".jsonl", ".ndjson")) for path in files):
        message = f"{listing(documents, 5)} may hold rows, or describe the JSON Lines files here."
        raise DataError(f"{message} Choose with a glob, such as '*.jsonl*' or '*.json*'.", folder)


def _extension(path: str) -> str:
    """The last extension in lower case, with the one before it if it is that of a compression."""
    rest, extension = os.path.splitext(path.lower())
    return os.path.splitext(rest)[1] + extension if extension in registry.COMPRESSED else extension


def _refuse_duplicates(files: list[str], folder: str) -> None:
    """Raise if a file is there in several compressions, whose rows would be read twice."""
    plain = (os.path.splitext(p)[0] if p.endswith(registry.COMPRESSED) else p for p in files)
    twin, count = Counter(plain).most_common(1)[0]
    if count > 1:
        message = f"the folder holds {os.path.basename(twin)} {count} times, compressed or not."
        raise DataError(f"{message} Choose one kind with a glob.", folder)
