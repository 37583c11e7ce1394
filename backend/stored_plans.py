"""Compiles the plans that a .pte carries for devices without a shader compiler."""

import logging

from vkdelegate.backend.settings import BASELINE, Settings
from vkdelegate.compiler.planner import compile_plans
from vkdelegate.serialization.errors import ExportError, UnsupportedError
from vkdelegate.serialization.graph import Graph
from vkdelegate.serialization.plan import Plan
from vkdelegate.serialization.profiles import PROFILES
from vkdelegate.shaders.discovery import NoCompilerError, find_toolchain, warn_of_loss

_log = logging.getLogger("vkdelegate")


def compile_stored_plans(graph: Graph, settings: Settings) -> dict[str, tuple[Plan, ...]]:
    plans = {}
    for name, target in {BASELINE: PROFILES[BASELINE], **settings.targets}.items() if settings.stores_plans else ():
        try:
            toolchain = find_toolchain(target, settings.compiler)
            warn_of_loss(toolchain, target)
            plans[name] = compile_plans(graph, toolchain.restrict(target), toolchain)
        except NoCompilerError as error:
            _log.warning("The file holds no plans, so a device will need its own shader compiler: %s", error)
            break
        except UnsupportedError as error:
            if name in settings.targets:
                raise ExportError(f"the model cannot run on the target '{name}': {error}") from error
            _log.warning("The file holds no plan for the %s profile: %s", name, error)
    return plans
