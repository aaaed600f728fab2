import json

import gguf
import numpy as np
import pytest

from tests.support.tiny_model import TOKENIZER, TOKENS, tiny_repository
from triode.actors.providers.local.convert import Conversion, UnsupportedModel


def convert(folder, files):
    folder.mkdir(exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    Conversion(folder).write(sorted(folder.glob("*.safetensors")), folder / "out.gguf")
    return gguf.GGUFReader(folder / "out.gguf")


def tensors(reader):
    return {tensor.name: tensor.data.tobytes() for tensor in reader.tensors}


@pytest.mark.parametrize(("dtype", "shards"), [("F16", 1), ("F32", 1), ("BF16", 3)])
def test_number_type_and_sharding_do_not_change_the_result(tmp_path, dtype, shards):
    plain = convert(tmp_path / "plain", tiny_repository())
    other = convert(tmp_path / "other", tiny_repository(dtype, shards))
    assert len(plain.tensors) == 11
    assert tensors(other) == tensors(plain)


def test_matrices_are_quantized_and_norms_are_not(tmp_path):
    kinds = {t.name: t.tensor_type.name for t in convert(tmp_path, tiny_repository()).tensors}
    assert kinds["blk.0.attn_q.weight"] == "Q8_0"
    assert kinds["blk.0.attn_norm.weight"] == "F32"


def test_the_vocabulary_is_padded_to_the_embedding_table(tmp_path):
    kinds = np.array(
        convert(tmp_path, tiny_repository()).fields[gguf.Keys.Tokenizer.TOKEN_TYPE].contents()
    )
    assert kinds[len(TOKENS) - 1] == gguf.TokenType.CONTROL
    assert list(kinds[len(TOKENS) :]) == [gguf.TokenType.UNUSED] * 6


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "bert"}, "architecture is bert"),
        ({"num_local_experts": 8}, "expert"),
        ({"layer_types": ["mamba", "attention"]}, "state-space"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "rotary"),
        ({"hidden_size": None}, "hidden_size"),
    ],
)
def test_a_network_that_would_run_wrongly_is_refused(tmp_path, config, reason):
    with pytest.raises(UnsupportedModel, match=reason):
        convert(tmp_path, tiny_repository(**config))


def test_an_unknown_tokenizer_is_refused(tmp_path):
    tokenizer = json.dumps(TOKENIZER | {"pre_tokenizer": None}).encode()
    with pytest.raises(UnsupportedModel, match="tokenizer"):
        convert(tmp_path, tiny_repository() | {"tokenizer.json": tokenizer})


def test_a_failed_conversion_leaves_no_file(tmp_path):
    files = tiny_repository(num_hidden_layers=0)
    with pytest.raises(UnsupportedModel, match="unknown tensor"):
        convert(tmp_path, files)
    assert {path.name for path in tmp_path.iterdir()} == set(files)
