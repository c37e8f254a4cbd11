"""Embeddings as JSON carries them: base64 of a safetensors, .npy or `torch.save` file."""

import io
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch

from omnizoo.media.urls import decode_data_url
from omnizoo.prompt.inputs import MediaInput
from omnizoo.types import InputError


def read_embeddings(part: MediaInput, allow_torch_save: bool) -> Any:
    """From one file, or a dict of files and plain numbers. A file with several tensors is such a dict."""
    if not part.embedded:
        return part.payload
    if isinstance(part.payload, dict):
        return {key: _read_entry(value, key, allow_torch_save) for key, value in part.payload.items()}
    if not isinstance(part.payload, str):
        raise InputError("embeddings must be base64 of a safetensors or .npy file, or an object of such strings.")
    return _read_file(part.payload, f"{part.kind}_embeds", allow_torch_save)


def _read_entry(value: Any, key: str, allow_torch_save: bool) -> Any:
    if isinstance(value, list):
        return [_read_entry(entry, key, allow_torch_save) for entry in value]
    return _read_file(value, key, allow_torch_save) if isinstance(value, str) else value


def _read_file(text: str, key: str, allow_torch_save: bool) -> Any:
    data = decode_data_url(text if text.startswith("data:") else f"data:;base64,{text}")
    try:
        if data.startswith(b"\x93NUMPY"):
            array = np.load(io.BytesIO(data), allow_pickle=False)
            return _checked(torch.from_numpy(array.astype(array.dtype.newbyteorder("="))), len(data))
        if not data.startswith(b"PK\x03\x04"):
            tensors = safetensors.torch.load(data)
            return _checked(next(iter(tensors.values())) if len(tensors) == 1 else tensors, len(data))
        if not allow_torch_save:
            raise InputError("torch.save files are read only under --enable-mm-embeds. Send safetensors or .npy.")
        if sum(entry.file_size for entry in zipfile.ZipFile(io.BytesIO(data)).infolist()) > len(data):
            raise InputError("the file is compressed, and torch.save writes none that is.")
        return _checked(torch.load(io.BytesIO(data), map_location="cpu", weights_only=True), len(data))
    except InputError:
        raise
    except Exception as error:  # three readers, each with errors of its own
        raise InputError(f"{key} is not a readable safetensors or .npy file ({type(error).__name__}).") from None


def _checked(value: Any, file_bytes: int) -> Any:
    """A pickle can describe far more than it holds: by strides of 0, sparsely, or by naming one tensor many times."""
    tensors = list(value.values()) if isinstance(value, Mapping) else value if isinstance(value, list) else [value]
    if not all(isinstance(t, torch.Tensor) and t.layout is torch.strided and not t.is_complex() for t in tensors):
        raise InputError("the file must hold dense tensors of real numbers, and nothing else.")
    if sum(tensor.nbytes for tensor in tensors) > file_bytes or any(tensor.is_meta for tensor in tensors):
        raise InputError("the tensors are larger than their file. Call .contiguous() before saving.")
    return value
