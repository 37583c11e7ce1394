from dataclasses import replace

import pytest
import torch

from support import Traced


@pytest.mark.tooling
def test_the_validation_layers_catch_a_missing_barrier(validation_messages, monkeypatch):
    traced = Traced(lambda x: x.softmax(0).softmax(1), torch.randn(4, 4))
    plan = traced.plan()
    unsafe = replace(plan, dispatches=tuple(replace(dispatch, barrier=False) for dispatch in plan.dispatches))
    monkeypatch.setattr("support.compile_plans", lambda *_, **__: [unsafe])
    traced.run()
    assert any("SYNC-HAZARD" in message for message in validation_messages)
    validation_messages.clear()
