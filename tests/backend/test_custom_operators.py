import runpy
import shutil

import pytest
import torch
from torch import nn

from support import ROOT, Function, check_export, invoke, report
from vkdelegate.backend import register_operator
from vkdelegate.runtime import InputError, ToolchainError

EXAMPLE = ROOT / "examples/custom_operator"


def copy_of_the_example(folder, library):
    """Torch registers a name only once in a process."""
    shutil.copytree(EXAMPLE, folder, dirs_exist_ok=True)
    (folder / "snake.py").write_text((EXAMPLE / "snake.py").read_text().replace("vocoder::", f"{library}::"))
    return folder / "snake.py"


def test_the_example_exports_and_runs(capsys):
    runpy.run_path(str(EXAMPLE / "snake.py"), run_name="__main__")
    assert "matches PyTorch" in capsys.readouterr().out
    page = (ROOT / "docs/custom-operators.md").read_text()
    assert all((EXAMPLE / name).read_text() in page for name in ("snake.glsl", "snake.yaml"))


def test_ops_passes_the_example_and_catches_a_wrong_shader(tmp_path):
    right, wrong = (copy_of_the_example(tmp_path / name, name) for name in ("right", "wrong"))
    assert [case["passed"] for case in report("ops", "snake", "--quick", "--plugin", right)["cases"]] == [True] * 4
    shader = wrong.with_suffix(".glsl")
    # Wrong in one element only, as at the edge of a tile.
    shader.write_text(shader.read_text().replace("wave * wave /", "(at == out_numel - 1 ? 9.0 : wave * wave) /"))
    printed = invoke("ops", "snake", "--quick", "--plugin", wrong, status=1)
    assert printed.count("FAILED") == 4 and "differs from PyTorch" in printed


@torch.library.custom_op("tests::split_signs", mutates_args=())
def split_signs(x: torch.Tensor, shift: int) -> tuple[torch.Tensor, torch.Tensor]:
    return x.abs() + shift, (x < 0).int()


split_signs.register_fake(lambda x, shift: (torch.empty_like(x), torch.empty_like(x, dtype=torch.int32)))

SPLIT_SIGNS = """void compute(int group) {
  const int at = group * THREADS + thread;
  store_out0(at, abs(load_x(at)) + float(arg_shift));  // größe
  store_out1(at, int(load_x(at) < 0.0));
}"""


def register(folder, template=SPLIT_SIGNS, variants="", encoding="utf-8"):
    (folder / "op.glsl").write_text(template, encoding, newline="\r\n")
    (folder / "op.yaml").write_text(variants, encoding, newline="\r\n")
    register_operator(split_signs, folder / "op.glsl")


def test_several_results_between_other_operators_from_files_saved_on_windows(tmp_path):
    register(tmp_path, variants="axes:\n  threads: [64]\n", encoding="utf-8-sig")
    layer, rows = nn.Linear(6, 6), [{0: torch.export.Dim("rows", max=99)}]
    model = Function(lambda x: [part.t() * 2 for part in split_signs(layer(x), 3)])
    model.layer = layer
    check_export(model, torch.randn(5, 6), dynamic=rows, also=[(torch.randn(77, 6),)])


def test_mistakes_are_named(tmp_path):
    with pytest.raises(InputError, match=r"op\.yaml.*'int'"):
        register(tmp_path, variants="axes:\n  dtype: [int]\n")
    with pytest.raises(InputError, match="keys must be among"):
        register(tmp_path, variants="axis: {}")
    register(tmp_path, SPLIT_SIGNS.replace("abs(", "absolute("))
    with pytest.raises(ToolchainError, match=r"(?s):3:.*absolute"):
        check_export(lambda x: split_signs(x, 1), torch.randn(5))
