"""The bridge to ExecuTorch's runtime, for methods that have CPU operators."""
