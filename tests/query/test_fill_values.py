"""`pad` and `pack` fill each field as Hugging Face's collators do, in tables and streams."""

import json

import numpy as np
import pytest
import transformers

import stoker
from tests.integrations.helpers import make_tokenizer

NAMES = ["input_ids", "labels", "attention_mask", "token_type_ids", "special_tokens_mask"]
ROWS = [dict(zip(NAMES, [[5, 6], [7, 8], [1, 1], [0, 1], [0, 0]], strict=True))] * 2


@pytest.fixture(params=[stoker.open, stoker.stream])
def rows(request, tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return request.param(tmp_path / "a.jsonl")


@pytest.fixture(params=["pad", "pack"])
def filled(request):
    def first_row(rows, names, **options):
        batch = next(iter(stoker.DataLoader(getattr(rows, request.param)(names, 3, **options))))
        return {name: batch[name][0].tolist() for name in names}

    return first_row


def test_a_pad_id_fills_as_a_collator_would(rows, filled):
    tokenizer = make_tokenizer()
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, padding="max_length", max_length=3)
    expected = {name: values[0].tolist() for name, values in collator(ROWS).items()}
    assert filled(rows, NAMES, value=tokenizer.pad_token_id) == expected
    assert filled(rows, NAMES) == expected | {"input_ids": [5, 6, 0]}


def test_names_with_a_prefix(rows, filled):
    names = {"decoder_attention_mask": 0, "chosen_labels": -100, "label_ids": -100, "relabels": 9}
    names |= {"attn_mask": 0, "input_mask": 0}
    found = filled(rows.select(dict.fromkeys(names, "labels")), list(names), value=9)
    assert found == {name: [7, 8, fill] for name, fill in names.items()}


def test_a_dict_names_all_other_fields(rows, filled):
    found = filled(rows, NAMES[:3], value={"input_ids": 4})
    assert [values[-1] for values in found.values()] == [4, -100, 0]
    found = filled(rows, NAMES[:3], value=dict.fromkeys(NAMES[:3], 4))
    assert [values[-1] for values in found.values()] == [4, 4, 4]
    with pytest.raises(ValueError, match="no fill value for input_ids"):
        filled(rows, NAMES[:3], value={"labels": -100})


def test_a_marker_for_labels_alone_is_obeyed(rows, filled):
    assert filled(rows, ["labels"], value=-1) == {"labels": [7, 8, -1]}
    assert filled(rows, ["labels"], value=1) == {"labels": [7, 8, -100]}
    with pytest.raises(ValueError, match="no pad token"):
        filled(rows, NAMES, value=None)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint64", "bool"])
def test_labels_that_cannot_be_negative(rows, filled, dtype):
    rows = rows.cast({"labels": dtype})
    with pytest.raises(ValueError, match=r"cannot hold -100.*cast\({'labels': 'int64'}\)"):
        filled(rows, ["labels"])
    assert filled(rows.cast({"labels": "int64"}), ["labels"])["labels"][-1] == -100
    assert filled(rows, ["labels"], value={"labels": 1})["labels"][-1] == 1


def test_labels_of_text_take_the_value():
    table = stoker.open({"labels": np.array([["a"], ["b"]])})
    assert table.pad("labels", 2, "O")[0]["labels"].tolist() == ["a", "O"]
