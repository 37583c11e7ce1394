"""Writes seeds for fuzz.cpp into a folder: programs, a .ptd, and bare payloads and plans."""

import sys
from dataclasses import replace
from pathlib import Path

import torch
from executorch.exir import to_edge_transform_and_lower

from vkdelegate.partitioner import VulkanPartitioner
from vkdelegate.serialization.payload import Payload
from vkdelegate.serialization.plan import Loop, encode_plans
from vkdelegate.serialization.pte import ProgramFile

_CHECKSUM_BYTES = 32


class Model(torch.nn.Linear):
    def forward(self, x, scale):
        return super().forward(x.add_(1)), scale.item() * 2, torch.ones(2)


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    traced = torch.export.export(Model(2, 2), (torch.ones(3, 2), torch.tensor(2)))
    partitioner = VulkanPartitioner({"external_constants_max_data_bytes": 1 << 20})
    program = to_edge_transform_and_lower(traced, partitioner=[partitioner]).to_executorch()
    program.write_tensor_data_to_file(folder)
    samples = (Path(__file__).parents[2] / "tests/serialization").glob("*.pte")
    seeds = []
    for file in map(ProgramFile, (program.buffer, *samples)):
        payload = file.methods["forward"].calls[0].payload
        plans = Payload(payload).stored_plans()["minimum"]
        looped = replace(plans[-1], loops=(Loop(0, 1, 2), Loop(0, 1, 3)))
        without_appendix = file.with_appendix({})[0]
        seeds += file.data, without_appendix, payload[:-_CHECKSUM_BYTES], encode_plans(plans), encode_plans([looped])
    for number, seed in enumerate(seeds):
        (folder / f"seed{number}").write_bytes(seed)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
