"""Weights are known by what the real libraries write."""

import io
import struct
import zipfile

import numpy as np
import pytest

from milkweed.catalog.weights import HEAD_SIZE, is_weights_by_content, is_weights_by_name


@pytest.mark.parametrize("is_zip", [True, False])
def test_what_torch_saves(is_zip):
    torch, file = pytest.importorskip("torch"), io.BytesIO()
    torch.save({"layer": torch.ones(9)}, file, _use_new_zipfile_serialization=is_zip)
    assert is_weights_by_content(file.getvalue()[:HEAD_SIZE])


def test_safetensors_and_gguf():
    header = b'{"layer":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'
    assert is_weights_by_content(struct.pack("<Q", len(header)) + header + b"\0")
    assert is_weights_by_content(b"GGUF\3\0\0\0")


def test_data_is_not_taken_for_weights():
    array, archive = io.BytesIO(), io.BytesIO()
    np.save(array, np.arange(9))
    with zipfile.ZipFile(archive, "w") as out:
        out.writestr("train/0.jpg", b"data.pkl")
    heads = [
        array.getvalue(),
        archive.getvalue(),
        np.arange(512).tobytes(),
        b'{"text": "a"}\n',
        b"",
    ]
    assert not any(map(is_weights_by_content, heads))


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        (b"Model.SafeTensors", True),
        (b"model.onnx_data", True),
        (b"pytorch_model.bin", None),
        (b"tokens.npy", None),
        (b"train-00001-of-01024", False),
        (b"shard.tar", False),
        (b"__3_0.distcp", False),
    ],
)
def test_names(name, verdict):
    assert is_weights_by_name(name) is verdict
