"""Compiles the plans that a .pte carries for devices without a shader compiler."""

import logging

from vkdelegate.backend.progress import report
from vkdelegate.backend.settings import Settings
from vkdelegate.compiler.planner import compile_plans
from vkdelegate.serialization.errors import ExportError, UnsupportedError
from vkdelegate.serialization.graph import Graph
from vkdelegate.serialization.payload import StoredPlans
from vkdelegate.serialization.profiles import BASELINE, PROFILES
from vkdelegate.shaders.discovery import NoCompilerError, find_toolchain, warn_of_loss

_log = logging.getLogger("vkdelegate")


def compile_stored_plans(graph: Graph, settings: Settings) -> dict[str, StoredPlans]:
    plans = {}
    for name, target in {BASELINE: PROFILES[BASELINE], **settings.targets}.items() if settings.stores_plans else ():
        report(f"Compiling plans for {name}")
        try:
            toolchain = find_toolchain(target, settings.compiler)
            warn_of_loss(toolchain, target)
            plans[name] = StoredPlans.of(target, compile_plans(graph, toolchain.restrict(target), toolchain, report))
        except NoCompilerError as error:
            _log.warning("The file holds no plans, so a device will need its own shader compiler: %s", error)
            break
        except UnsupportedError as error:
            if name in settings.targets:
                raise ExportError(f"the model cannot run on the target '{name}': {error}") from error
            _log.warning("The file holds no plan for the %s profile: %s", name, error)
    return plans
