"""Gets a Whisper model in CTranslate2's format, which takes the network only once."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import huggingface_hub
import numpy as np
from safetensors.numpy import load_file
from tqdm.auto import tqdm

from triode.pipeline.errors import TriodeError

# A change to the converter's output needs a new number.
_STORE_VERSION = "whisper-v1"
_FILES = ["*.json", "vocabulary.txt", "model.bin", "model.safetensors"]
_TOKENIZER_FILES = ("tokenizer.json", "preprocessor_config.json")


def fetch(model: str, on_progress: Callable[[float], None]) -> Path:
    """`model` is a repository on Hugging Face, or a folder that is in the format already."""
    if (folder := Path(model).expanduser()).is_absolute():
        if not all((folder / name).is_file() for name in ("model.bin", "tokenizer.json")):
            raise TriodeError(f"{folder} needs a model.bin and a tokenizer.json.")
        return folder
    store = huggingface_hub.cached_assets_path("triode", model, _STORE_VERSION)
    # This file is written last, so the folder that it names is complete.
    ready = store / "folder.txt"
    if ready.exists() and (folder := Path(ready.read_text("utf-8"))).joinpath("model.bin").exists():
        return folder
    folder = _download(model, on_progress)
    if not (folder / "model.bin").exists():
        folder = _converted(folder, store / "int8")
    ready.write_text(str(folder), "utf-8")
    return folder


def _download(repository: str, on_progress: Callable[[float], None]) -> Path:
    # The library leaves its bars open, and they draw once more when they are garbage collected.
    is_downloading = True

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options["disable"] = False
            super().__init__(*arguments, **options)

        def display(self, *_: Any, **__: Any) -> None:
            # The small files come first, and would fill the bar.
            if is_downloading and self.unit == "B" and self.total and self.total > 10**7:
                on_progress(self.n / self.total)

    on_progress(0)
    try:
        download = huggingface_hub.snapshot_download
        return Path(download(repository, allow_patterns=_FILES, tqdm_class=Bar))
    except Exception as error:  # Which HTTP library raises depends on the client's version.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise TriodeError(f"It could not be downloaded from Hugging Face: {cause}") from error
    finally:
        is_downloading = False


def _converted(source: Path, target: Path) -> Path:
    needed = ("model.safetensors", "config.json", "generation_config.json", *_TOKENIZER_FILES)
    if missing := [name for name in needed if not (source / name).exists()]:
        raise TriodeError(f"It has no model.bin, and converting it takes {', '.join(missing)}.")
    with TemporaryDirectory(dir=target.parent) as temporary:
        (made := Path(temporary, "model")).mkdir()
        _convert(source, made)
        try:
            made.rename(target)
        except OSError:
            if not target.exists():  # Otherwise another process was quicker.
                raise
    return target


def _convert(source: Path, target: Path) -> None:
    """CTranslate2's own converter needs torch, which is ten times the size of the model."""
    from ctranslate2.specs import WhisperSpec
    from tokenizers import Tokenizer

    shape = json.loads((source / "config.json").read_bytes())
    if shape.get("model_type") != "whisper":
        raise TriodeError("It is not a Whisper model.")
    spec = WhisperSpec(
        *(shape["encoder_layers"], shape["encoder_attention_heads"]),
        *(shape["decoder_layers"], shape["decoder_attention_heads"]),
    )
    _fill(spec, load_file(source / "model.safetensors"))

    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokens = [tokenizer.id_to_token(id) for id in range(tokenizer.get_vocab_size())]
    times = (f"<|{step * 0.02:.2f}|>" for step in range(shape["vocab_size"] - len(tokens)))
    spec.register_vocabulary([*tokens, *times])
    generation = json.loads((source / "generation_config.json").read_bytes())
    spec.config.suppress_ids = generation["suppress_tokens"]
    spec.config.suppress_ids_begin = generation["begin_suppress_tokens"]
    spec.config.lang_ids = sorted(generation.get("lang_to_id", {}).values())
    spec.validate()
    spec.optimize(quantization="int8")
    spec.save(str(target))
    for name in _TOKENIZER_FILES:
        shutil.copyfile(source / name, target / name)


def _fill(spec: Any, tensors: dict[str, Any]) -> None:
    def tensor(name: str) -> Any:
        return tensors[f"model.{name}"].astype(np.float32, copy=False)

    def bias(name: str) -> Any:
        if name.endswith("k_proj"):  # The keys' projection has none.
            return np.zeros(len(tensor(f"{name}.weight")), np.float32)
        return tensor(f"{name}.bias")

    def linear(part: Any, *names: str) -> None:
        part.weight = np.concatenate([tensor(f"{name}.weight") for name in names])
        part.bias = np.concatenate([bias(name) for name in names])

    def norm(part: Any, name: str) -> None:
        part.gamma, part.beta = tensor(f"{name}.weight"), bias(name)

    def attention(part: Any, name: str, *joined: str) -> None:
        norm(part.layer_norm, f"{name}_layer_norm")
        for each, kinds in zip(part.linear, [*joined, "out"], strict=True):
            linear(each, *(f"{name}.{kind}_proj" for kind in kinds.split()))

    for side, stack in (("encoder", spec.encoder), ("decoder", spec.decoder)):
        stack.position_encodings.encodings = tensor(f"{side}.embed_positions.weight")
        norm(stack.layer_norm, f"{side}.layer_norm")
        for number, layer in enumerate(stack.layer):
            name = f"{side}.layers.{number}"
            attention(layer.self_attention, f"{name}.self_attn", "q k v")
            if side == "decoder":
                attention(layer.attention, f"{name}.encoder_attn", "q", "k v")
            norm(layer.ffn.layer_norm, f"{name}.final_layer_norm")
            linear(layer.ffn.linear_0, f"{name}.fc1")
            linear(layer.ffn.linear_1, f"{name}.fc2")
    linear(spec.encoder.conv1, "encoder.conv1")
    linear(spec.encoder.conv2, "encoder.conv2")
    embeddings = tensor("decoder.embed_tokens.weight")
    spec.decoder.embeddings.weight = spec.decoder.projection.weight = embeddings
