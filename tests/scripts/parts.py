"""What a pipeline needs beside its model, made without a download."""

from tests.scripts.families import VOCABULARY

WORDS = "<pad> <s> </s> <unk> a cat dog sat ran on the mat far away again".split()


def tokenizer(**settings):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = [*WORDS, *(f"w{number}" for number in range(len(WORDS), VOCABULARY))]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), WORDS, strict=False))
    return PreTrainedTokenizerFast(tokenizer_object=core, **special, **settings)
