"""What an export does with large weights."""

import gc
import weakref

import pytest
import torch
import transformers
from executorch.exir import to_edge_transform_and_lower

from language_support import SMALL, random_model
from support import TOLERANCE, assert_matches, exported_bytes
from vkdelegate.backend import ExportError
from vkdelegate.backend.decoder import capture_decoder
from vkdelegate.partitioner import VulkanPartitioner
from vkdelegate.runtime import load


def test_an_export_leaves_no_weight_behind():
    model, x = torch.nn.Linear(4099, 4100), torch.randn(2, 4099)
    data = exported_bytes(model, x, precision="fp16", dynamic=[{0: torch.export.Dim("rows", max=4)}])
    with load(data) as program:
        assert_matches(program.run(x.numpy()), model(x), TOLERANCE["fp16"])
    storage = weakref.ref(model.weight.untyped_storage())
    del model
    assert storage() is None


def test_capturing_a_decoder_leaves_no_weight_behind():
    model = random_model(transformers.LlamaConfig(**SMALL | {"num_hidden_layers": 1}))
    capture_decoder(model, 16, 4, "fp32")
    storage = weakref.ref(model.lm_head.weight.untyped_storage())
    del model
    gc.collect()
    assert storage() is None


def test_a_weight_that_changes_before_it_is_written_is_refused():
    model = torch.nn.Linear(1025, 1024)
    traced = torch.export.export(model, (torch.randn(1, 1025),))
    lowered = to_edge_transform_and_lower(traced, partitioner=[VulkanPartitioner(targets=None)]).to_executorch()
    with torch.no_grad():
        model.weight += 1
    with pytest.raises(ExportError, match="changed after"):
        bytes(lowered.buffer)
