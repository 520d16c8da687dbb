"""`transformers.pipeline`, on inputs whose sizes vary."""

import numpy as np
import pytest
import torch

from tests.scripts.families import FAMILIES
from tests.scripts.parts import tokenizer
from tests.scripts.running import compare

SENTENCES = ["the cat sat on the mat", "a dog ran", "a dog ran far away", "the cat sat again"]


def pipeline(task, model, **parts):
    import transformers

    return transformers.pipeline(task, model=model, device="cpu", **parts)


def bert(task):
    return FAMILIES["BERT"].build(task, initializer_range=0.3)


def scores(answers):
    return {answer["label"]: answer["score"] for answer in answers}


def equal(actual, expected):
    assert actual == expected


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def test_classification():
    def script(compile):
        model = bert("ForSequenceClassification")
        classify = compile(pipeline("text-classification", model, tokenizer=tokenizer()))
        return [scores(answers) for answers in classify(SENTENCES[:2], batch_size=2, top_k=None)]

    compare(script, same=close)


@pytest.mark.sweep
def test_embeddings():
    def script(compile):
        embed = compile(pipeline("feature-extraction", bert(""), tokenizer=tokenizer()))
        return embed(SENTENCES, return_tensors=True)

    assert compare(script).graphs == 2  # for the first length, and for any


@pytest.mark.sweep
def test_generation():
    def script(compile):
        model = FAMILIES["GPT-2"].build(initializer_range=0.3)
        write = compile(pipeline("text-generation", model, tokenizer=tokenizer()))
        return write(SENTENCES[:2], max_new_tokens=4, do_sample=False)

    compare(script, same=equal)


@pytest.mark.sweep
def test_images():
    from PIL import Image
    from transformers import ViTImageProcessor

    pixels = np.random.default_rng(0).integers(256, size=(3, 20, 24, 3), dtype=np.uint8)

    def script(compile):
        processor = ViTImageProcessor(size={"height": 16, "width": 16})
        model = FAMILIES["ViT"].build(initializer_range=0.3)
        classify = compile(pipeline("image-classification", model, image_processor=processor))
        return list(map(scores, classify([*map(Image.fromarray, pixels)], batch_size=2)))

    compare(script, same=close)


@pytest.mark.sweep
def test_speech():
    from transformers import Wav2Vec2FeatureExtractor

    sounds = [np.random.default_rng(0).normal(size=n).astype(np.float32) for n in (200, 330, 270)]

    def script(compile):
        model = FAMILIES["Wav2Vec2"].build(task="ForCTC", initializer_range=0.3)
        parts = {"tokenizer": tokenizer(), "feature_extractor": Wav2Vec2FeatureExtractor()}
        return compile(pipeline("automatic-speech-recognition", model, **parts))(sounds)

    assert all(answer["text"] for answer in compare(script, same=equal).result)
