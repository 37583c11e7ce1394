// Written by scripts/native_tables.py from the tables in serialization/, which give the reasons.
constexpr int kTargetVersion = 2;
constexpr uint32_t kDiscreteComputeUnits = 32;
constexpr double kDiscreteWorkPerSubmission = 200000000000.0;
constexpr const char* kFeatures[] = {
    "storage8",
    "storage16",
    "float16",
    "int64",
    "float64",
    "special_floats",
    "subgroups",
    "integer_dot",
    "cooperative_matrix",
};
constexpr const char* kLimits[] = {
    "max_invocations",
    "max_shared_bytes",
    "max_buffer_range",
    "max_bindings",
    "max_groups",
    "max_image_extent",
};
constexpr Rule<GpuFamily> kFamilyRules[] = {
    {{0, 10, true, 0, 0, false}, {"swiftshader", 32, 64, 4, HUGE_VAL, false, false}},
    {{0, 0, true, 0, 0, false}, {"software", 32, 0, 4, HUGE_VAL, false, false}},
    {{0, 14, false, 0, 0, false}, {"metal", 32, 0, 8, 50000000000.0, false, false}},
    {{4318, 0, false, 0, 0, false}, {"nvidia", 32, 0, 4, 20000000000.0, true, true}},
    {{4098, 0, false, 0, 0, false}, {"amd", 32, 0, 8, 20000000000.0, false, false}},
    {{32902, 0, false, 16, 0, false}, {"intel-xe2", 16, 0, 8, 100000000000.0, false, false}},
    {{32902, 0, false, 0, 0, false}, {"intel", 16, 0, 6, 10000000000.0, false, false}},
    {{4203, 0, false, 0, 0, false}, {"metal", 32, 0, 8, 50000000000.0, false, false}},
    {{5045, 0, false, 0, 0, false}, {"mali", 32, 16, 4, 2000000000.0, false, false}},
    {{20803, 0, false, 0, 0, false}, {"adreno", 32, 64, 2, 5000000000.0, false, false}},
    {{5348, 0, false, 0, 0, false}, {"videocore", 32, 64, 1, 1000000000.0, false, false}},
    {{4112, 0, false, 0, 0, false}, {"powervr", 32, 64, 4, 1000000000.0, false, false}},
    {{0, 0, false, 0, 0, false}, {"unknown", 32, 0, 4, 1000000000.0, false, false}},
};
constexpr Rule<const char*> kFalseClaims[] = {
    {{0, 1, false, 0, 0, true}, "cooperative_matrix"},
    {{0, 2, false, 0, 0, true}, "cooperative_matrix"},
    {{0, 13, false, 16, 0, false}, "cooperative_matrix"},
    {{0, 14, false, 0, 10400, false}, "special_floats"},
};
