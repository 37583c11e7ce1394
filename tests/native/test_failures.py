"""Each kind of bad input gives a status, and a message that names the fix."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch._higher_order_ops import while_loop

from support import ROOT, assert_matches, exported_bytes
from vkdelegate.serialization import payload, plan
from vkdelegate.serialization.payload import Payload, StoredPlans, encode_payload
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.serialization.repacking import with_payloads

pytestmark = pytest.mark.tooling
SAMPLE = ROOT / "tests/serialization/graph_v2.pte"
ONES = np.ones((2, 2), np.float32)
OUT_OF_MEMORY, DEVICE_LOST = -2, -4


def assert_like(answers, *patterns):
    assert len(answers) == len(patterns)
    for answer, pattern in zip(answers, patterns):
        assert re.match(pattern, str(answer)), answer


def sample_with(change):
    """`change` makes new stored plans from the one that it has."""
    file = ProgramFile(SAMPLE)
    source = Payload(file.methods["forward"].calls[0].payload)
    changed = encode_payload(source.graph(), change(source.stored()["minimum"].plans), source.arity)
    return b"".join(with_payloads(file, {"forward": [changed]}, {}))


def needing(plans, **needs):
    return tuple(replace(item, needs=replace(item.needs, **needs)) for item in plans)


def test_wrong_arguments_leave_the_program_usable(native):
    wrong = ONES.astype(np.float64), ONES[0], np.ones((99, 2), np.float32), np.ones((3, 2), np.float32), -ONES
    steps = [("run", "forward", x) for x in wrong]
    *answers, result = native.play(
        ("open", SAMPLE), *steps, ("run", "forward"), ("run", "step"), ("misuse",), ("run", "forward", ONES)
    )
    assert_like(
        answers,
        "minimum",
        r"bad argument: input 'x' must be float32\[1..9, 2\], but is float64\[2, 2\]. Convert it",
        r"bad argument: .* but is float32\[2\]",
        r"bad argument: .* but is float32\[99, 2\]. .*bounds that allow",
        r"bad argument: .* requires .*!= 3",
        r"bad argument: .*x is negative",
        r"bad argument: 'forward' has 1 input\(s\), but got 0",
        r"bad argument: the program has no method 'step'. It has: forward",
        r"bad argument: ",
    )
    assert result[0].tolist() == [16, 24]


def test_every_truncation_and_changed_byte_is_refused_or_harmless(native):
    """A file that is cut just where its appendix begins is whole, and so is one with a change in its padding."""
    data, generator = SAMPLE.read_bytes(), np.random.default_rng(0)
    cut = [data[:size] for size in (0, 7, 30, len(data) - 1, *generator.integers(len(data), size=20))]
    flipped = [data[:at] + bytes([data[at] ^ 16]) + data[at + 1 :] for at in generator.integers(len(data), size=30)]
    files = [native.file(content) for content in cut + flipped]
    answers = native.play(*(step for file in files for step in (("open", file), ("run", "forward", ONES))))
    assert all(opened.startswith("bad file: ") for opened in answers[: 2 * len(cut) : 2])
    for opened, result in zip(answers[::2], answers[1::2]):
        assert opened.startswith("bad file: ") or result[0].tolist() == [16, 24]


def test_newer_files_and_files_that_are_not_programs(native, monkeypatch, tmp_path):
    files = []
    for module, name in ((plan, "PLAN_VERSION"), (payload, "PAYLOAD_VERSION")):
        with monkeypatch.context() as patch:
            patch.setattr(module, name, getattr(module, name) + 1)
            files.append(native.file(sample_with(lambda plans: {"minimum": StoredPlans(plans)})))
    answers = native.play(*(("open", file) for file in (*files, __file__, tmp_path, tmp_path / "absent")))
    newer, unreadable = (
        r"bad file: .* format version \d, .*Upgrade vkdelegate",
        "bad file: cannot read .* Check the path",
    )
    assert_like(answers, newer, newer, "bad file: .* not an ExecuTorch program", unreadable, unreadable)


def test_the_choice_of_plan_follows_the_family_the_tuning_and_exclusions(native):
    def choices(plans):
        return {
            "huge": StoredPlans(needing(plans, max_shared_bytes=1 << 30), "software", is_tuned=True),
            "rich": StoredPlans(needing(plans, features=("int64", "storage8", "storage16"))),
            "kin": StoredPlans(needing(plans, features=("int64", "storage16")), "software"),
            "tuned": StoredPlans(needing(plans, features=("float64",)), "software", is_tuned=True),
        }

    file, empty = native.file(sample_with(choices)), native.file(sample_with(lambda plans: {}))
    exclusions = "", "float64", "float64,int64", "half"
    assert_like(
        native.play(*(("open", file, f"exclude={names}") for names in exclusions), ("open", empty)),
        "tuned",
        "kin",
        r"no plan: .*'huge' needs max_shared_bytes of 1073741824; 'rich' needs int64;.*`vkdelegate pack",
        "bad argument: cannot exclude 'half'. The features are: storage8",
        "no plan: .*the file has none.*`vkdelegate pack",
    )


def test_no_driver_and_no_such_device(native):
    no_driver = dict.fromkeys(("VK_DRIVER_FILES", "VK_ICD_FILENAMES"), str(native.path("absent.json")))
    assert_like(native.play(("open", SAMPLE), environment=no_driver), "no device: .*Install the GPU's Vulkan driver")
    answers = native.play(("open", SAMPLE, "device=voodoo"), ("open", SAMPLE, "device=0"))
    assert_like(answers, "no device: .*'voodoo'.* one of: 0: ", "minimum")


@pytest.mark.parametrize(
    "function,call",
    [("vkCreateDevice", 1), ("vkCreateBuffer", 3), ("vkCreateComputePipelines", 2), ("vkAllocateDescriptorSets", 2)],
)
def test_a_load_without_memory_can_be_tried_again(function, call, native):
    environment = native.faulty(FAIL_FUNCTION=function, FAIL_CALL=call, FAIL_RESULT=OUT_OF_MEMORY)
    *answers, result = native.play(
        ("open", SAMPLE), ("open", SAMPLE), ("run", "forward", ONES), environment=environment
    )
    assert_like(answers, "no memory: .*Close other programs", "minimum")
    assert result[0].tolist() == [16, 24]


def test_a_buffer_beyond_the_device(native):
    def huge(plans):
        *others, last = plans
        buffers = tuple(replace(item, size=1 << 40) if item.role == "input" else item for item in last.buffers)
        return {"minimum": StoredPlans((*others, replace(last, buffers=buffers)))}

    assert_like(native.play(("open", native.file(sample_with(huge)))), "no memory: a buffer needs .*smaller shapes")


@pytest.mark.parametrize("function", ["vkQueueSubmit", "vkWaitForFences"])
@pytest.mark.parametrize("result,status", [(DEVICE_LOST, "lost: .*open it again"), (OUT_OF_MEMORY, "no memory")])
def test_a_failure_in_a_run(function, result, status, native):
    """It may have changed the state, so that needs a reset. A lost device needs a new program."""
    steps = [("open", SAMPLE), *[("run", "forward", ONES)] * 8, ("reset",), ("open", SAMPLE), ("run", "forward", ONES)]
    answers = native.play(*steps, environment=native.faulty(FAIL_FUNCTION=function, FAIL_CALL=5, FAIL_RESULT=result))
    failure, *later = [answer for answer in answers[1:9] if isinstance(answer, str)]
    assert_like([failure, later[-1]], status, status if result == DEVICE_LOST else "bad argument: .*Reset it")
    assert answers[9].startswith("lost" if result == DEVICE_LOST else "minimum")
    assert answers[-1][0].tolist() == [16, 24]


@pytest.mark.long
def test_a_thousand_loads_leak_nothing(native):
    """scripts/test-native runs this under LeakSanitizer, and the validation layers report any object that is left."""
    answers = native.play(*[("open", SAMPLE, f"cache={native.folder}"), ("run", "forward", ONES)] * 1000)
    assert all(result[0].tolist() == [16, 24] for result in answers[1::2])


def test_a_loop_that_never_ends_is_stopped(native):
    def model(x):
        return while_loop(lambda x: x.sum() > 1, lambda x: (x / 2,), (x,))

    opening = "open", native.file(exported_bytes(model, torch.ones(1), targets=())), "loop_seconds=2"
    _, endless, (result,) = native.play(opening, *(("run", "forward", torch.tensor([x])) for x in (torch.inf, 6.0)))
    assert_like([endless, result], "failed: a loop in the model has not ended", r"\[0.75\]")


def test_a_mutated_input_that_another_input_aliases_is_refused(native):
    x = torch.ones(3)
    file = native.file(exported_bytes(lambda a, b: a.add_(1) * b, x.clone(), x.clone(), targets=()))
    answers = native.play(("open", file), ("run", "forward", x, x), ("run", "forward", "@0", "@0"))
    assert_like(answers[2:], "bad argument: .*shares memory")


def test_an_index_out_of_range_and_a_damaged_weight(native):
    model, ids = nn.Embedding(9000, 72), torch.tensor([0, 8999])
    data = exported_bytes(model, ids, targets=())
    at = data.index(model.weight[-1].detach().numpy().tobytes())
    damaged = native.file(data[:at] + b"\xff\xff" + data[at + 2 :])
    *answers, result = native.play(
        ("open", damaged), ("open", native.file(data)), ("run", "forward", ids + 1), ("run", "forward", ids)
    )
    assert_like(answers, "bad file: .*checksum of weight", "minimum", "bad argument: an index is out of range")
    assert_matches(result, model(ids))
