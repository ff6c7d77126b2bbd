"""The cache of items as the lifter still makes it, until its loader gives it one."""

from stoker.media.item_cache import ItemCache


class PixelCache(ItemCache):
    def __init__(self, count: int, size: int) -> None:
        super().__init__()
        self.begin_pass(count, count)
