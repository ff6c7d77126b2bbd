"""A tiny tokenizer, and a Trainer that loads through Stoker."""

import tokenizers
import transformers

import stoker

WORDS = ["?", "_", "user", "assistant", *"abcdefg"]


class Trainer(stoker.TrainerMixin, transformers.Trainer):
    pass


def make_tokenizer():
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "?")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="_", chat_template=template
    )
