import runpy

from support import ROOT


def test_the_operator_list_is_current_and_all_of_core_aten_is_accounted_for():
    page = runpy.run_path(str(ROOT / "scripts/list_operators.py"))["page"]()
    assert (ROOT / "docs/operators.md").read_text() == page
    assert "there is no lowering" not in page
