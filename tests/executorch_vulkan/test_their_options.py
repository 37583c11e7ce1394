"""Our partitioner, called as ExecuTorch's is."""

import pytest
import torch
from executorch.backends.vulkan.serialization.vulkan_graph_schema import VkStorageType
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.dialects._ops import ops as edge_ops
from torch import nn

from support import ROOT, TOLERANCE, assert_matches
from vkdelegate.partitioner import VulkanPartitioner
from vkdelegate.partitioner.compile_options import WITHOUT_EFFECT
from vkdelegate.runtime import InputError, load
from vkdelegate.runtime.session import graph_sources
from vkdelegate.serialization.pte import ProgramFile


@pytest.mark.tooling
def test_options_and_lists_by_position(tmp_path):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Softmax(1), nn.Linear(8, 4)), torch.randn(2, 8)
    options = {
        "force_fp16": True,
        "storage_type_override": VkStorageType.BUFFER,
        "external_constants_max_data_bytes": 999,
    }
    partitioner = VulkanPartitioner(options, [edge_ops.edge.aten.tanh.default], None, ["activation.Soft"], targets=None)
    lowered = to_edge_transform_and_lower(torch.export.export(model, (x,)), partitioner=[partitioner]).to_executorch()
    assert [node.op for node in partitioner.cpu_nodes] == ["aten.tanh.default", "aten._softmax.default"]
    file = ProgramFile(lowered.buffer)
    assert not file.named_data and {source.graph().precision for source in graph_sources(file.methods["forward"])} == {
        "fp16"
    }
    lowered.write_tensor_data_to_file(tmp_path)
    with load(lowered.buffer, data=tmp_path.glob("*.ptd")) as program:
        assert_matches(program.run(x.numpy()), model(x), TOLERANCE["fp16"])


def test_unknown_and_contradicting_options_are_errors():
    VulkanPartitioner(dict.fromkeys(WITHOUT_EFFECT, True))
    assert all(f"`{name}`" in (ROOT / "docs/migrating.md").read_text() for name in WITHOUT_EFFECT)
    with pytest.raises(InputError, match="no key 'force_f16'"):
        VulkanPartitioner({"force_f16": True})
    with pytest.raises(InputError, match="contradicts"):
        VulkanPartitioner({"force_fp16": True}, precision="fp32")
