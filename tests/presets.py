"""Tiny KerasHub models in local folders. Each function skips its test where KerasHub is absent."""

import pytest

VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "é", "##s", ","]


def hub():
    return pytest.importorskip("keras_hub", reason="needs the extra `hub`", exc_type=ImportError)


def write_resnet(folder):
    sizes = {"stackwise_num_filters": [64], "stackwise_num_blocks": [1], "stackwise_num_strides": [1]}
    hub().models.ResNetBackbone([64], [3], block_type="basic_block", **sizes).save_to_preset(folder)


def write_distilbert(folder):
    hub().models.DistilBertBackbone(len(VOCABULARY), 1, 1, 4, 4, max_sequence_length=8).save_to_preset(folder)
    hub().models.DistilBertTokenizer(VOCABULARY).save_to_preset(folder)
