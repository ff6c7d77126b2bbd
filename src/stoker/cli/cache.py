"""`stoker cache`: lists and clears what Stoker keeps on disk."""

from argparse import Namespace

from stoker.cli.main import Outcome
from stoker.storage import cache, settings


def run(options: Namespace) -> Outcome:
    entries, folder = cache.entries(), settings.cache_dir()
    clearing = options.clear or options.action == "clear"
    shown = [entry for entry in entries if not clearing or cache.remove(entry)]
    total = sum(entry.size for entry in shown)
    lines = [f"{settings.size_text(entry.size):>9}  {entry.about}" for entry in shown]
    lines.append(
        f"{'Removed' if clearing else 'There are'} {len(shown)} caches, "
        f"{settings.size_text(total)}, in {folder}."
    )
    if busy := len(entries) - len(shown):
        lines.append(f"{busy} are being built, and were left.")
    listed = [
        {"path": str(entry.path), "about": entry.about, "bytes": entry.size} for entry in shown
    ]
    return Outcome(
        {"folder": str(folder), "bytes": total, "removed" if clearing else "caches": listed}, lines
    )
