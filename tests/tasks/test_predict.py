"""How `predict` shows answers."""

import numpy as np
import pytest
from PIL import Image

from vkdelegate.runtime import InputError
from vkdelegate.tools.predictions import draw_boxes, print_answers

CAT = {"score": 0.9, "label": "[red]cat\x1b", "box": {"xmin": 40, "ymin": 30, "xmax": 150, "ymax": 90}}


@pytest.mark.parametrize(
    ("answer", "header", "row"),
    [
        ([CAT], "label score xmin ymin xmax ymax", "[red]cat? 0.9 40 30 150 90"),
        ([], "note", "nothing found"),
        ({"text": " Hi.", "chunks": [{"timestamp": (3601.5, None), "text": " Hi."}]}, "start end text", "3601.50 Hi."),
        ([{"generated_text": "Hallo"}], "generated_text", "Hallo"),
        (np.array([0.5, -0.25]), "embedding", "0.5000 -0.2500"),
    ],
)
def test_each_kind_of_answer_is_a_table(answer, header, row, capsys):
    print_answers(["name"], [answer])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert (lines[0], lines[2]) == (f"input {header}", f"name {row}")


def test_boxes_are_drawn_where_they_are(tmp_path):
    Image.new("L", (200, 100)).save(tmp_path / "photo.png")
    draw_boxes(str(tmp_path / "photo.png"), [CAT], tmp_path / "boxes.png")
    assert Image.open(tmp_path / "boxes.png").getbbox() == (40, 30, 151, 91)
    with pytest.raises(InputError, match=r"End it with \.png"):
        draw_boxes(str(tmp_path / "photo.png"), [CAT], tmp_path / "boxes.txt")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["boxes.png", "photo.png"]
