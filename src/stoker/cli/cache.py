"""`stoker cache`: lists and clears what Stoker keeps on disk."""

from argparse import Namespace

from stoker.cli.outcome import Outcome
from stoker.runtime import settings
from stoker.storage import cache_folder


def run(options: Namespace) -> Outcome:
    entries = cache_folder.entries()
    about = {entry: entry.about for entry in entries}  # while they are there
    if options.clear or options.action == "clear":
        shown = [entry for entry in entries if cache_folder.remove(entry)]
        verb, key = "Removed", "removed"
    else:
        shown = entries
        verb, key = "There are", "caches"
    folder = settings.cache_dir()
    total = sum(entry.size for entry in shown)
    lines = [f"{settings.size_text(entry.size):>9}  {about[entry]}" for entry in shown]
    lines.append(f"{verb} {len(shown)} caches, {settings.size_text(total)}, in {folder}.")
    if busy := len(entries) - len(shown):
        lines.append(f"{busy} are being built or are in use, and were left.")
    listed = [{"path": str(each.path), "about": about[each], "bytes": each.size} for each in shown]
    return Outcome({"folder": str(folder), "bytes": total, key: listed}, lines)
