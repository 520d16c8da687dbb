"""Small random models of many families, each with a batch to call it on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

VOCABULARY = 64
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 8}
SEQ2SEQ = {
    "vocab_size": VOCABULARY,
    "d_model": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
    **{
        f"{half}_{name}": size
        for half in ("encoder", "decoder")
        for name, size in {"layers": 1, "attention_heads": 4, "ffn_dim": 48}.items()
    },
}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "image_size": 16,
    "patch_size": 8,
}


def tokens(length=7):
    """Two rows, the second padded."""
    mask = torch.ones(2, length, dtype=torch.long)
    mask[1, -2:] = 0
    return {"input_ids": torch.randint(3, VOCABULARY, mask.shape) * mask, "attention_mask": mask}


def text():
    batch = tokens()
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def translation():
    return {**tokens(), "labels": torch.randint(3, VOCABULARY, (2, 5))}


def pictures():
    return {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.tensor([0, 1])}


def captions():
    return {**tokens(), "pixel_values": torch.randn(2, 3, 16, 16), "return_loss": True}


def spectra():
    return {"input_features": torch.randn(2, 8, 20), "labels": torch.randint(3, VOCABULARY, (2, 5))}


def sounds():
    return {"input_values": torch.randn(2, 200), "labels": torch.tensor([0, 1])}


@dataclass(frozen=True)
class Family:
    build: Callable
    batch: Callable


def of_transformers(model_type, task, batch, **settings):
    def build(task=task, **changes):
        import transformers

        config = transformers.AutoConfig.for_model(model_type, **settings | changes)
        model = getattr(transformers, f"AutoModel{task}").from_config(config)
        if task == "ForCausalLM":
            model.loss_type = task  # else GPT-2 logs a warning, which breaks the graph
        return model.eval()

    return Family(build, batch)


def of_timm(name, size=32, **settings):
    def build():
        import timm

        if "." not in name:
            return timm.create_model(name, num_classes=5, **settings).eval()
        module, kind = name.split(".")
        return getattr(getattr(timm.models, module), kind)(num_classes=5, **settings).eval()

    return Family(build, lambda: {"x": torch.randn(2, 3, size, size)})


causal = partial(of_transformers, task="ForCausalLM", batch=text)
masked = partial(of_transformers, task="ForMaskedLM", batch=text)

FAMILIES = {
    "GPT-2": causal("gpt2", **TEXT),
    "Llama": causal("llama", **DECODER),
    "Gemma 2": causal("gemma2", **DECODER, sliding_window=4, attn_implementation="eager"),
    "Qwen3": causal("qwen3", **DECODER),
    "BLOOM": causal("bloom", **TEXT),
    "Mixtral": causal("mixtral", **DECODER, num_local_experts=4, output_router_logits=True),
    "Mamba": causal("mamba", **TEXT, state_size=4),
    "Mamba-2": causal(
        "mamba2", **TEXT, state_size=4, num_heads=4, head_dim=16, n_groups=1, chunk_size=4
    ),
    "BERT": masked("bert", **TEXT),
    "DeBERTa-v2": masked(
        "deberta-v2",
        **TEXT,
        relative_attention=True,
        pos_att_type=["p2c", "c2p"],
        position_buckets=4,
    ),
    "ModernBERT": masked(
        "modernbert",
        **TEXT | {"num_hidden_layers": 2},
        local_attention=4,
        cls_token_id=1,
        sep_token_id=2,
    ),
    "T5": of_transformers(
        "t5",
        "ForSeq2SeqLM",
        translation,
        vocab_size=VOCABULARY,
        d_model=32,
        d_kv=8,
        d_ff=48,
        num_layers=1,
        num_heads=4,
        decoder_start_token_id=0,
    ),
    "BART": of_transformers("bart", "ForSeq2SeqLM", translation, **SEQ2SEQ),
    "Whisper": of_transformers(
        "whisper",
        "ForSpeechSeq2Seq",
        spectra,
        **SEQ2SEQ,
        num_mel_bins=8,
        max_source_positions=10,
        max_target_positions=16,
        begin_suppress_tokens=None,
    ),
    "Wav2Vec2": of_transformers(
        "wav2vec2",
        "ForAudioClassification",
        sounds,
        **TEXT,
        conv_dim=(8, 8),
        conv_stride=(5, 2),
        conv_kernel=(10, 3),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        classifier_proj_size=8,
    ),
    "ViT": of_transformers("vit", "ForImageClassification", pictures, **VISION),
    "CLIP": of_transformers(
        "clip", "", captions, text_config=TEXT, vision_config=VISION, projection_dim=8
    ),
    "ResNet": of_timm("resnet10t", channels=(8, 8, 16, 16), stem_width=8, zero_init_last=False),
    "ConvNeXt": of_timm(
        "convnext.ConvNeXt", depths=(1, 1, 1, 1), dims=(8, 8, 16, 16), ls_init_value=0.5
    ),
    "EfficientNet": of_timm("test_efficientnet"),
    "Swin": of_timm(
        "swin_transformer.SwinTransformer",
        img_size=32,
        embed_dim=8,
        depths=(2, 1),
        num_heads=(2, 2),
        window_size=4,
    ),
    "MLP-Mixer": of_timm(
        "mlp_mixer.MlpMixer", img_size=32, patch_size=8, num_blocks=1, embed_dim=16
    ),
}
