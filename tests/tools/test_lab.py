"""`audit`, `probe`, `ops`, `shaders`, `profile`, `tune` and `verify`."""

import json
import subprocess

import pytest
import torch
from torch import nn

from support import TOLERANCE, assert_matches, exported_bytes, invoke, report
from vkdelegate.runtime import InputError, load
from vkdelegate.runtime.vulkan.commands import Recording
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.serialization.tuning import APPENDIX_ENTRY, decode_tuning
from vkdelegate.tools import tuning
from vkdelegate.tools.catalogue import all_variants
from vkdelegate.tools.probes import SECTIONS


@pytest.mark.parametrize(
    "sections",
    [
        pytest.param(["overhead", "bandwidth"], id="some"),
        pytest.param(list(SECTIONS), id="all", marks=pytest.mark.long),
    ],
)
def test_probe_checks_its_kernels_and_draws_the_roofline(sections, tmp_path):
    found = report("probe", *sections, "--quick", "--roofline", tmp_path / "roofline.png")["measurements"]
    assert {item["section"] for item in found} == {*sections, "arithmetic"}
    assert all(item["is_right"] and item["microseconds"] > 0 for item in found)
    assert (tmp_path / "roofline.png").read_bytes().startswith(b"\x89PNG")


def test_probe_times_by_the_wall_clock_and_names_its_sections():
    assert "PASSED" in invoke("probe", "overhead", "--quick", "--timer", "wall")
    with pytest.raises(InputError, match="There are: overhead"):
        invoke("probe", "bandwith")


def test_the_built_in_cases_of_ops_pass():
    cases = report("ops", "--quick")["cases"]
    assert {(case["precision"], case["storage"]) for case in cases} == {
        (precision, storage) for precision in ("fp32", "fp16") for storage in ("buffer", "texture")
    }
    assert all(case["passed"] and case["microseconds"] > 0 for case in cases)


@pytest.mark.tooling
def test_every_declared_variant_compiles_to_valid_spirv(tmp_path, needs_matrix_units):
    variants = report("shaders", "-o", tmp_path)["variants"]
    left_out = [item for item in variants if "spirv_bytes" not in item]
    # Debian 12's compilers lack cooperative matrices, so `scripts/test` runs this with conda-forge's.
    assert not [v for v in left_out if needs_matrix_units or "cooperative_matrix" not in v["needs"]]
    files = list(tmp_path.glob("*.spv"))
    assert len(files) + len(left_out) == len(all_variants())
    for file in files:
        subprocess.run(["spirv-val", "--target-env", "vulkan1.1", file], check=True)


def test_shaders_lists_and_prints():
    assert invoke("shaders").count("matmul_shared(") > 1
    assert invoke("shaders", "scan", "--print").startswith("#version")


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    model, x = nn.Sequential(nn.Linear(40, 64), nn.GELU(), nn.LayerNorm(64)), torch.randn(33, 40)
    path = tmp_path_factory.mktemp("lab") / "model.pte"
    path.write_bytes(exported_bytes(model, x))
    return path, x, model(x)


def test_profile_names_each_dispatch_and_writes_a_trace(small_model, tmp_path):
    product, norm = report("profile", small_model[0], "--quick", "--trace", tmp_path / "trace.json")["dispatches"]
    assert "0" in product["modules"] and "2" in norm["modules"] and "aten.linear.default" in product["operators"]
    assert product["kernel"].startswith("mat") and norm["kernel"].startswith("norm")
    assert product["microseconds"] > 0 and product["roofline_share"] > 0
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len([event for event in events if event["ph"] == "X"]) == 2
    assert "gelu" in invoke("profile", small_model[0], "--quick")


def test_tuned_winners_reach_later_loads_through_the_cache_and_the_file(small_model, tmp_path, monkeypatch):
    path, x, expected = small_model

    def kernels(file):
        return [item["kernel"] for item in report("profile", file, "--quick")["dispatches"]]

    # Clocks that favour whatever was built last, so that the winners do not depend on this machine's speed.
    seen = []
    measure = tuning.time_dispatches

    def time_dispatches(plan, *rest):
        seen.extend([plan] * (plan not in seen))
        return [1 / (1 + seen.index(plan)) for _ in measure(plan, *rest)]

    monkeypatch.setattr(tuning, "time_dispatches", time_dispatches)
    monkeypatch.setattr(tuning, "time_whole_plan", lambda plan, *_: 0.5 if seen and plan is not seen[0] else 1.0)
    monkeypatch.setenv("VKDELEGATE_CACHE", str(tmp_path / "cache"))
    before = kernels(path)
    result = report("tune", path, "--quick", "-o", tmp_path / "tuned.pte")
    (plan,) = result["plans"]
    after = kernels(path)
    assert not plan["rejected"] and after != before and set(plan["winners"].values()) <= set(after)

    tuned = ProgramFile(tmp_path / "tuned.pte")
    assert decode_tuning(tuned.appendix[APPENDIX_ENTRY]) == {result["device"]: plan["winners"]}
    monkeypatch.setenv("VKDELEGATE_CACHE", str(tmp_path / "empty"))
    assert kernels(tmp_path / "tuned.pte") == after
    with load(tmp_path / "tuned.pte") as program:
        assert_matches(program.run(x.numpy()), expected)


class Overflowing(nn.Module):
    """The middle layer's results are beyond half, and the norm after it brings them back."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(16, 16), nn.Linear(16, 4)
        self.block = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.LayerNorm(16))
        for layer in self.block[:2]:
            layer.weight.data *= 2000

    def forward(self, x):
        return self.head(self.block(self.stem(x)))


def test_verify_names_an_overflow_and_its_advice_works(tmp_path):
    model, x, path = Overflowing().eval(), torch.randn(12, 16), tmp_path / "model.pt2"
    torch.export.save(torch.export.export(model, (x,)), path)
    assert report("verify", path)["passed"]
    finding = report("verify", path, "--precision", "fp16", status=1)["finding"]
    assert finding["module"] == "block.1" and "overflows half" in finding["problem"]
    assert "--keep-fp32 block.1" in finding["advice"]
    assert "PASSED" in invoke("verify", path, "--precision", "fp16", "--keep-fp32", "block.1")
    with load(exported_bytes(model, x, precision="fp16", fp32_modules=["block.1"])) as program:
        assert_matches(program.run(x.numpy()), model(x), TOLERANCE["fp16"])


def test_verify_names_a_nan_that_pytorch_has_too(tmp_path):
    class Root(nn.Module):
        def forward(self, x):
            return x.sqrt()

    program = torch.export.export(nn.Sequential(nn.Linear(8, 8), Root(), nn.Linear(8, 2)), (torch.randn(3, 8),))
    torch.export.save(program, tmp_path / "model.pt2")
    assert "(aten.sqrt.default) in module '1': a NaN appears" in invoke("verify", tmp_path / "model.pt2", status=1)


def test_audit_builds_the_kernels_of_every_plan_and_runs_nothing(tmp_path, monkeypatch):
    rows = ({0: torch.export.Dim("rows", max=200)},)
    model = nn.Sequential(nn.RMSNorm(64), nn.Linear(64, 48))
    (tmp_path / "model.pte").write_bytes(exported_bytes(model, torch.randn(9, 64), dynamic=rows))
    monkeypatch.delattr(Recording, "run")
    kernels = report("audit", tmp_path / "model.pte")["kernels"]
    assert {"matvec", "matmul_shared", "norm"} <= {kernel["name"].partition("(")[0] for kernel in kernels}
    assert all(kernel["compile_seconds"] > 0 for kernel in kernels)
    assert all((kernel["spills"] is None) == (not kernel["statistics"]) for kernel in kernels)
    assert f"{len(kernels)} kernels took" in invoke("audit", tmp_path / "model.pte")
