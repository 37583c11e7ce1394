// {{ "OpSUDot" if target.fast_dot == "mixed" else "OpSDot" }} on packed bytes.
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019], id = {{ 4452 if target.fast_dot == "mixed" else 4450 }})
int packed_dot(uint a, uint b, spirv_literal int format);
int dot_bytes(uint a, uint b) { return packed_dot(a, b, 0); }
