import json
import os

from support import command, first_on_path


def doctor(**environment):
    result = command("doctor", "--json", env={**os.environ, **environment})
    return result.returncode, json.loads(result.stdout)


def test_the_self_test_passes_even_without_a_compiler_or_a_cache():
    status, report = doctor(PATH="", VKDELEGATE_CACHE="/dev/null/cache")
    assert status == 0 and report["self_test"] == "passed" and report["devices"] and not report["compilers"]
    assert all(fix in " ".join(report["problems"]) for fix in ("apt install glslang-tools", "Set VKDELEGATE_CACHE"))


def test_with_no_driver_and_with_no_loader(tmp_path):
    status, report = doctor(VK_DRIVER_FILES="/none", VK_ICD_FILENAMES="/none")
    assert status == 1 and report["loader"] and "mesa-vulkan-drivers" in report["problems"][0]
    (tmp_path / "vulkan.py").write_text("raise OSError('Cannot find Vulkan SDK version.')")
    result = command("doctor", env={**os.environ, **first_on_path(tmp_path)})
    assert result.returncode == 1 and "Compiler: /" in result.stdout and "apt install libvulkan1" in result.stdout
