"""Plain text with a line a row."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from tests.formats.helpers import streamed_values


@pytest.mark.parametrize("memory", ["1GB", "1"])
@given(
    st.lists(st.text('a é\t\x0b\u2028,"', max_size=4), min_size=1, max_size=9),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.booleans(),
)
def test_text_has_a_row_for_each_line(tmp_path_factory, memory, lines, end, encoding, is_closed):
    stoker.configure(memory=memory)
    text = end.join(lines) + end * (is_closed or not lines[-1])
    (path := tmp_path_factory.mktemp("text") / "a.txt").write_bytes(text.encode(encoding))
    options = {"encoding": encoding}
    assert stoker.open(path, **options)["text"][::-1].tolist() == lines[::-1]
    assert streamed_values(path, "text", **options) == lines
