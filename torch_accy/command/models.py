"""`torch-accy explain`: the report of a Hugging Face model, from its configuration alone."""

import functools
import inspect
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torch_accy.errors import AccyError
from torch_accy.report.explain import explain
from torch_accy.report.report import Report
from torch_accy.torch_private import FakeTensorMode


def explain_model(
    name: str, batch: int, length: int | None, dtype: str, backward: bool, target: str
) -> Report:
    model, device = _model(name).train(backward), "cuda" if torch.cuda.is_available() else "cpu"
    examples, mode = _examples(model, batch, length), FakeTensorMode(allow_non_fake_inputs=True)
    shapes = ", ".join(f"{key}: {tuple(x.shape)}" for key, x in examples.items())
    title = f"{name} ({type(model).__name__}), {dtype}, {shapes}"

    @functools.cache  # tied weights stay tied
    def fake(meta: torch.Tensor) -> torch.Tensor:  # on meta, PyTorch would fuse no attention
        kind = getattr(torch, dtype) if meta.is_floating_point() else meta.dtype
        with mode:
            x = torch.empty(meta.shape, dtype=kind, device=device)
            return nn.Parameter(x, meta.requires_grad) if isinstance(meta, nn.Parameter) else x

    for owner in model.modules():
        for key, x in [*owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False)]:
            setattr(owner, key, fake(x))
        if hasattr(owner, "layerdrop") or hasattr(getattr(owner, "config", None), "layerdrop"):
            owner.training = False  # which layers it would skip depends on data
    inputs = {key: fake(x) for key, x in examples.items()}
    try:
        with torch.set_grad_enabled(backward):
            report = explain(model, backward=backward, target=target)(**inputs)
    except Exception as error:
        raise AccyError(f"cannot plan {title} without data: {_cause(error)}") from error
    return replace(report, name=title)


def _model(name: str) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise AccyError("`explain` needs transformers: pip install transformers") from error
    if not (Path(name).exists() or re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)):
        raise AccyError(f"{name!r} is neither a folder nor a name such as 'openai-community/gpt2'")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        # A GPU's attention has dropout within its one call, where the CPU's would be expanded.
        config.update({key: 0.0 for key in vars(config) if re.match(r"att\w*_p?drop", key)})
        kinds = (getattr(transformers, kind, None) for kind in config.architectures or ())
        with torch.device("meta"):
            return next(filter(None, kinds), transformers.AutoModel.from_config)(config)
    except Exception as error:
        raise AccyError(f"cannot load {name!r}; is it a model? {_cause(error)}") from error


def _examples(model: Any, batch: int, length: int | None) -> dict[str, torch.Tensor]:
    config, wanted = model.config, [model.main_input_name]
    empty = functools.partial(torch.empty, device="meta")
    vision = getattr(config, "vision_config", config)
    side = getattr(vision, "image_size", None) or 224
    image = getattr(vision, "num_channels", 3), *([side, side] if isinstance(side, int) else side)
    tokens = length or min(128, getattr(config.get_text_config(), "max_position_embeddings", 128))
    known = {key: empty(batch, tokens).long() for key in ("input_ids", "decoder_input_ids")}
    known |= {"pixel_values": empty(batch, *image), "input_values": empty(batch, length or 16000)}
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        known["input_features"] = empty(batch, config.num_mel_bins, 2 * config.max_source_positions)
    if wanted[0] not in known:
        raise AccyError(f"no example of {wanted[0]} is known; call torch_accy.explain with one")
    wanted += ["decoder_input_ids"] * config.is_encoder_decoder
    if vision is not config and not model.can_generate():
        wanted += ["input_ids", "pixel_values"]
    return {key: known[key] for key in wanted if key in inspect.signature(model.forward).parameters}


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or repr(error)
