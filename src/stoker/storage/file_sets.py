"""`Files`: reads batches of byte ranges from the files of one column, wherever they lie."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from stoker import kernels
from stoker.arrays import Ints, address, distinct, groups, ints
from stoker.runtime import settings
from stoker.runtime.once import Once
from stoker.storage import ranges
from stoker.storage.archives.member_set import MemberSet
from stoker.storage.archives.members import METHOD, STORED, Member
from stoker.storage.files import File, MemberFile, RemoteFile, open_maps
from stoker.storage.memory_maps import most_with_descriptors
from stoker.storage.page_cache import ColdDetector
from stoker.storage.paths import Paths
from stoker.storage.remote.object_set import ObjectSet


class Maps(NamedTuple):
    """The address of each file's memory map. They are good for as long as this is held."""

    bases: Ints
    owners: object


class Files:
    """The files of one column, which batches of byte ranges refer to by number."""

    def __new__(cls, files: Sequence[File] = (), cold: ColdDetector | None = None) -> "Files":
        has_members = any(isinstance(file, MemberFile) for file in files)
        return object.__new__(_FilesInArchives if has_members else cls)

    def __init__(self, files: Sequence[File], cold: ColdDetector | None = None) -> None:
        self.files = list(files)
        self._paths = Paths(file.path for file in files)
        self.cold = cold or ColdDetector(self.files[0].path)
        self._maps: Once[Maps | None] = Once()
        self.sizes = ints([file.size for file in files])
        remote = [isinstance(file, RemoteFile) for file in files]
        self._is_remote = np.array(remote) if any(remote) else None
        self._objects: Once[ObjectSet] = Once()

    @staticmethod
    def of_segments(files: Sequence[File]) -> tuple["Files", Ints]:
        """Return the distinct files among those of some segments, and each segment's number."""
        by_path = {file.path: file for file in files}
        numbers = {path: number for number, path in enumerate(by_path)}
        return Files(list(by_path.values())), ints([numbers[file.path] for file in files])

    @property
    def are_downloaded_again(self) -> bool:
        """Whether some are objects without a mirror, so that each read of them takes a request."""
        return self._is_remote is not None and not self._remote().all_mirrored

    def explain(self) -> str:
        if self._is_remote is not None:
            return "from the store for each read" if self.are_downloaded_again else "from a mirror"
        return "with system calls" if self.maps() is None else "through a memory map"

    def maps(self) -> Maps | None:
        """Return None if `read` must be used.

        A mirror's map reads as zeros until `fill_maps` has said that it holds the bytes. The read
        itself belongs inside `reading_maps`.
        """
        if self._is_remote is None:
            return self._maps.get(self._map_all) if settings.may_map() else None
        objects = self._remote()
        if not self._is_remote.all() or not objects.all_mirrored or objects.addresses is None:
            return None
        return Maps(objects.addresses, objects)

    def close(self) -> None:
        """Let go of the maps, which a read that is under way holds until its end."""
        self._maps = Once()

    def fill_maps(self, numbers: Ints, offsets: Ints, reach: int) -> bool:
        """Have mirrors fetch `reach` bytes from each offset. Return whether all are there."""
        if self._is_remote is None:
            return True
        sizes = np.minimum(reach, self.sizes[numbers] - offsets)
        return bool(self._remote().need(numbers, offsets, sizes).all())

    @contextmanager
    def reading_maps(self, numbers: Ints, offsets: Ints, reach: int, dense: bool) -> Iterator[None]:
        """Prepare to read, inside `with`, up to `reach` bytes from each offset.

        Only `dense` reads, which skip few of those bytes, are worth a hint to the disk.
        """
        if self._is_remote is not None:
            yield
            return
        self.check(numbers)
        with self.cold.reading(len(numbers)) as cold:
            if cold and dense:
                self._hint(numbers, offsets, np.full(len(numbers), reach))
            yield
        self.check(numbers)  # a file cut short meanwhile may have read as zeros

    def check(self, numbers: Ints) -> None:
        """Raises if one of these files has changed."""
        for number in distinct(numbers).tolist() if len(self.files) > 1 else [0]:
            self.files[number].check()

    def _hint(self, numbers: Ints, offsets: Ints, sizes: Ints) -> None:
        """Ask the OS to prefetch byte ranges, so that the disk can fetch them all at once."""
        ranges.hint(self._paths, numbers, offsets, sizes)

    def read(self, numbers: Ints, offsets: Ints, sizes: Ints, targets: Ints) -> None:
        """Copies each range to the address in `targets`."""
        if self._is_remote is not None:
            far, wanted = self._is_remote[numbers], (offsets, sizes, targets)
            # A mirror is read through a map, with no check of the bounds.
            for position in np.flatnonzero(far & (offsets + sizes > self.sizes[numbers]))[:1]:
                self.files[numbers[position]].require(offsets[position] + sizes[position])
            among_remote = (np.cumsum(self._is_remote) - 1)[numbers[far]]
            self._remote().read(among_remote, *(each[far] for each in wanted))
            if far.all():
                return
            numbers, offsets, sizes, targets = (each[~far] for each in (numbers, *wanted))
        if len(self.files) > 1:
            order = np.argsort(numbers, kind="stable")
            numbers, offsets = numbers[order], offsets[order]
            sizes, targets = sizes[order], targets[order]
        try:
            with self.cold.reading(len(numbers)) as cold:
                if cold:
                    self._hint(numbers, offsets, sizes)
                ranges.read(self._paths, numbers, offsets, sizes, targets)
        finally:
            self.check(numbers)  # afterwards, so that a change during the read is seen too

    def _remote(self) -> ObjectSet:
        files = (file for file in self.files if isinstance(file, RemoteFile))
        return self._objects.get(lambda: ObjectSet([file.stored for file in files]))

    def _map_all(self) -> Maps | None:
        unmapped = sum(file.map_key not in open_maps for file in self.files)
        if len(open_maps) + unmapped > most_with_descriptors():
            return None
        maps = [view for file in self.files if (view := file.mapped()) is not None]
        return Maps(ints(list(map(address, maps))), maps) if len(maps) == len(self.files) else None


class _FilesInArchives(Files):
    """Members, which are read through the `Files` of their archives.

    A plain file among them counts as the one member of itself.
    """

    def __init__(self, files: Sequence[File], cold: ColdDetector | None = None) -> None:
        super().__init__(files, cold)
        outer = [file.archive if isinstance(file, MemberFile) else file for file in files]
        self._archives, self._homes = Files.of_segments(outer)
        table = ints(
            [f.member if isinstance(f, MemberFile) else Member(0, f.size, f.size) for f in files]
        )
        self._members = MemberSet(table, self._archives, self._homes, self._paths.__getitem__)
        self._is_compressed = table[:, METHOD] != STORED

    @property
    def are_downloaded_again(self) -> bool:
        return self._archives.are_downloaded_again and not self._is_compressed.all()

    def explain(self) -> str:
        if self._is_compressed.any():
            return "once it is decompressed from its archive"
        return self._archives.explain()

    def maps(self) -> Maps | None:
        if self._is_compressed.any() or (outer := self._archives.maps()) is None:
            return None
        each = np.arange(len(self.files))
        return self._maps.get(
            lambda: Maps(outer.bases[self._homes] + self._members.starts(each), outer)
        )

    def close(self) -> None:
        self._archives.close()
        super().close()

    def fill_maps(self, numbers: Ints, offsets: Ints, reach: int) -> bool:
        offsets = offsets + self._members.starts(numbers)
        return self._archives.fill_maps(self._homes[numbers], offsets, reach)

    @contextmanager
    def reading_maps(self, numbers: Ints, offsets: Ints, reach: int, dense: bool) -> Iterator[None]:
        offsets = offsets + self._members.starts(numbers)
        with self._archives.reading_maps(self._homes[numbers], offsets, reach, dense):
            yield

    def check(self, numbers: Ints) -> None:
        self._archives.check(self._homes[numbers])

    def read(self, numbers: Ints, offsets: Ints, sizes: Ints, targets: Ints) -> None:
        """A compressed member is kept once a part of it is read, since the rest will follow."""
        is_part = self._is_compressed[numbers] & (sizes != self.sizes[numbers])
        self._members.read(*(each[~is_part] for each in (numbers, offsets, sizes, targets)))
        numbers, offsets, sizes, targets = (x[is_part] for x in (numbers, offsets, sizes, targets))
        for number, picks in groups(numbers):
            file = self.files[number]
            assert isinstance(file, MemberFile)
            file.require(int((offsets[picks] + sizes[picks]).max()))
            content = file.decompressed()
            sources = address(content) + offsets[picks]
            kernels.io.copy.copy_ranges(sources, ints(sizes[picks]), ints(targets[picks]))
