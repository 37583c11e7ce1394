"""A device's bandwidth and peak arithmetic, which together bound any kernel."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vkdelegate.runtime.options import Options
from vkdelegate.serialization.cache import read_cache, write_cache
from vkdelegate.serialization.errors import InputError, ToolchainError
from vkdelegate.serialization.files import atomic_write, digest
from vkdelegate.tools.probes import arithmetic, memory
from vkdelegate.tools.probes.rig import Measurement, Rig


@dataclass(frozen=True)
class Roofline:
    """In billions a second."""

    bandwidth: float
    peaks: dict[str, float]

    def least_seconds(self, kernel: str, flops: float, traffic: float) -> float:
        unit = arithmetic.MATRIX if "cooperative" in kernel else arithmetic.INTEGER if "dot=True" in kernel else ""
        return max(flops / self.peaks.get(unit, self.peaks[arithmetic.SINGLE]), traffic / self.bandwidth) / 1e9


def _key(rig: Rig) -> str:
    return digest(rig.device.adapter.name, str(rig.device.adapter.properties.driverVersion), repr(rig.target))


def remember(rig: Rig, bandwidth: Sequence[Measurement], peaks: Sequence[Measurement]) -> Roofline:
    roofline = Roofline(bandwidth[0].rate or 0.0, {item.name: item.rate or 0.0 for item in peaks})
    if not rig.is_quick:
        write_cache("roofline", _key(rig), json.dumps(vars(roofline)).encode())
    return roofline


def roofline_of(options: Options, is_quick: bool) -> Roofline:
    """That of the last full probe, or else a new one."""
    rig = Rig(options, is_quick)
    if stored := read_cache("roofline", _key(rig)):
        return Roofline(**json.loads(stored))
    return remember(rig, list(memory.bandwidth(rig)), list(arithmetic.throughput(rig)))


def check_image_path(path: Path) -> None:
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ModuleNotFoundError as error:
        raise ToolchainError("drawing needs matplotlib. Install it: `pip install matplotlib`") from error
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes() or not path.parent.is_dir():
        raise InputError(f"cannot draw to {path}: name a .png, .svg or .pdf file in a folder that exists")


def draw(roofline: Roofline, device: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 4.5), layout="constrained")
    chart = figure.add_subplot(
        xscale="log", yscale="log", xlabel="Operations for each byte", ylabel="Billion operations a second"
    )
    ridge = max(roofline.peaks.values()) / roofline.bandwidth
    intensity = np.geomspace(min(ridge, 1) / 10, ridge * 10, 400)
    for name, peak in sorted(roofline.peaks.items(), key=lambda item: -item[1]):
        chart.plot(intensity, np.minimum(intensity * roofline.bandwidth, peak), label=f"{name}: {peak:,.0f}")
    chart.set_title(f"{device}: {roofline.bandwidth:,.0f} GB/s", parse_math=False)
    chart.grid(alpha=0.3)
    chart.legend(loc="lower right")
    try:
        with atomic_write(path) as file:
            figure.savefig(file, format=path.suffix[1:].lower(), dpi=130)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
