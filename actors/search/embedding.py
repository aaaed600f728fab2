"""Turns texts into vectors with a small ONNX model. Only the extra `memory` can import this."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from triode.actors.system.onnx import private_runtime
from triode.pipeline.errors import TriodeError
from triode.pipeline.json_text import valid_unicode

Vectors = NDArray[np.float32]  # One in each row, of length 1.

_FILES = ("onnx/model_quantized.onnx", "tokenizer.json")
_MAX_TOKENS = 256


class Embedder:
    """It may be used by several threads at once."""

    def __init__(self, model: str) -> None:
        """`model` is a repository on Hugging Face, or a folder that is laid out like one."""
        self.name = model
        graph, tokenizer = (_fetch(model, file) for file in _FILES)
        onnxruntime = private_runtime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # The other cores are for the user's commands.
        options.log_severity_level = 3
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self._inputs = [each.name for each in self._session.get_inputs()]
        self._tokenizer = Tokenizer.from_file(tokenizer)
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(_MAX_TOKENS)

    def embed(self, texts: Sequence[str]) -> Vectors:
        return np.stack([self._vector(text) for text in texts])

    def _vector(self, text: str) -> Vectors:
        # In a batch, a quantized model's result would depend on the other texts.
        ids = np.array([self._tokenizer.encode(valid_unicode(text)).ids], np.int64)
        given = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        by_token = self._session.run(None, {name: given[name] for name in self._inputs})[0][0]
        mean: Vectors = by_token.mean(axis=0)
        return mean / np.linalg.norm(mean)


class VectorTable:
    """Stored vectors, kept in memory in the order of their ascending keys."""

    def __init__(self) -> None:
        self.keys = np.empty(0, np.int64)
        self._blocks: list[Vectors] = []  # Joining them would copy all at each addition.

    def extend(self, rows: Sequence[tuple[int, bytes]]) -> None:
        if rows:
            keys, packed = zip(*rows, strict=True)
            block = np.frombuffer(b"".join(packed), np.float16).reshape(len(rows), -1)
            self._blocks.append(block.astype(np.float32))
            self.keys = np.concatenate([self.keys, keys])

    def cosines(self, query: Vectors, best: int, also: Sequence[int]) -> dict[int, float]:
        """By key, for the `best` rows and for those with the keys `also`."""
        if not self._blocks:
            return {}
        cosines = np.concatenate([block @ query for block in self._blocks])
        top = np.argpartition(-cosines, min(best, len(cosines) - 1))[:best]
        rows = np.concatenate([top, np.searchsorted(self.keys, also).astype(np.int64)])
        return dict(zip(self.keys[rows].tolist(), cosines[rows].tolist(), strict=True))


def packed(vector: Vectors) -> bytes:
    return vector.astype(np.float16).tobytes()


def _fetch(model: str, file: str) -> str:
    if (folder := Path(model).expanduser()).is_absolute():
        if not (folder / file).is_file():
            raise TriodeError(f"there is no {folder / file}")
        return str(folder / file)
    from huggingface_hub import hf_hub_download
    from tqdm import tqdm

    with suppress(FileNotFoundError):
        return hf_hub_download(model, file, local_files_only=True)
    no_bar: Any = partial(tqdm, disable=True)
    return hf_hub_download(model, file, tqdm_class=no_bar)
