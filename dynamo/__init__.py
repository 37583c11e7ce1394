"""The backend of `torch.compile(model, backend="vkdelegate")`, which an entry point registers."""
