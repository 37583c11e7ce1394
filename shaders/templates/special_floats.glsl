// SignedZeroInfNanPreserve for 32 bits. Without it a driver may turn `x < 0 ? 0 : x` into a max that drops NaN.
#extension GL_EXT_spirv_intrinsics : require
spirv_execution_mode(extensions = ["SPV_KHR_float_controls"], capabilities = [4466], 4461, 32);

