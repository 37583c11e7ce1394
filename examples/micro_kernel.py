"""Compiles a shader, runs it on numpy arrays, and reads its result and its time on the GPU."""

import numpy as np

from vkdelegate.runtime import Kernel

SOURCE = """#version 450
layout(local_size_x = {{ threads }}) in;
layout(constant_id = 0) const float SCALE = 1.0;
layout(push_constant) uniform Sizes { uint count; };
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) buffer Y { float y[]; };
void main() { uint i = gl_GlobalInvocationID.x; if (i < count) y[i] += SCALE * x[i]; }"""

x = np.arange(100_000, dtype=np.float32)
kernel = Kernel(SOURCE, variables={"threads": 64}, constants={"SCALE": 2.0})
result = kernel.run({"x": x, "y": np.ones_like(x)}, threads=x.size, push={"count": x.size})
print(result.outputs["y"][:4], f"in {result.seconds * 1e6:.1f} us")
