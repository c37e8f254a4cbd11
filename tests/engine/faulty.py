"""Qwen2-VL, with a fault for pictures of certain widths."""

import weakref
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

import omnizoo_qwen2_vl
from omnizoo.plugin import PluginInfo, hookimpl, register_plugin

FAULTS = {28: "preprocess", 56: "pieces", 84: "encode", 140: "rows", 168: "nan"}
"""What goes wrong with a picture of each width."""


class Faulty:
    @hookimpl
    def omnizoo_plugin(self):
        return PluginInfo(contract=(1, 0))

    @hookimpl
    def omnizoo_family(self, checkpoint):
        family = omnizoo_qwen2_vl.omnizoo_family(checkpoint)
        images = family.modalities[0]
        preprocess, make_encoder = images.preprocess, images.encoder

        def faulty_preprocess(item, layout):
            assert FAULTS.get(item.width) != "preprocess", "no pixels today"
            return list(preprocess(item, layout)) * (2 if FAULTS.get(item.width) == "pieces" else 1)

        def faulty_encoder(weights):
            encoder = make_encoder(weights)
            encode = partial(type(encoder).encode, weakref.proxy(encoder))  # so that the encoder forms no cycle

            def faulty_encode(pieces):
                faults = [FAULTS.get(piece.values.shape[-1]) for piece in pieces]
                assert "encode" not in faults, "no rows today"
                pairs = zip(encode(pieces), faults, strict=True)
                return [{"rows": rows[1:], "nan": rows * torch.nan}.get(fault, rows) for rows, fault in pairs]

            encoder.encode = faulty_encode
            return encoder

        images.preprocess, images.encoder = faulty_preprocess, faulty_encoder
        return replace(family, modalities=[images])


@contextmanager
def faulty_plugin():
    register_plugin("faulty", Faulty())
    try:
        yield "faulty"
    finally:
        register_plugin("faulty", None)
