"""What messages may hold."""

import pytest

import stoker


@pytest.mark.posix  # Windows allows no control codes in names
def test_control_codes_from_files_are_escaped(tmp_path, caplog):
    (path := tmp_path / "a\x1b[1m.csv").write_text("title\x1b[2J\n\na\x1b[2J,b\x9b\n1,2%\n3,4%\n")
    table = stoker.open(path)
    with pytest.raises(stoker.DataError) as raised:
        stoker.open(path, ["c"])
    loader = stoker.DataLoader(table, 2)
    list(loader)
    shown = [repr(table), repr(table["a\x1b[2J"]), repr(table.fields), repr(stoker.stream(path))]
    shown += [loader.explain(), str(loader.stats()), str(raised.value), *caplog.messages]
    assert caplog.messages and not {"\x1b", "\x9b"} & set("".join(shown))
