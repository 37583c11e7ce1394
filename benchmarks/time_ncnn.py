"""Times one converted model on ncnn's Vulkan backend, for compare.py.

It is a process of its own, because ncnn exits on some models and hangs on others.
"""

import json
import sys
from pathlib import Path

import ncnn
import numpy as np
from measuring import measure


def main() -> None:
    stem, precision, seconds = sys.argv[1:]
    saved = np.load(f"{stem}.npz")
    array = saved["example"][0] if saved["example"].dtype.kind == "f" else saved["example"][0].astype(np.int32)
    with ncnn.Net() as net:
        net.opt.use_vulkan_compute = True
        net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = precision == "fp16"
        if net.load_param(f"{stem}.ncnn.param") or net.load_model(f"{stem}.ncnn.bin"):
            raise SystemExit("ncnn cannot load the model")

        def run() -> np.ndarray:
            with net.create_extractor() as extractor:
                extractor.input("in0", ncnn.Mat(array))
                return np.array(extractor.extract("out0")[1])

        Path(f"{stem}.ncnn.json").write_text(json.dumps(measure(run, saved["reference"], float(seconds))))


if __name__ == "__main__":
    main()
