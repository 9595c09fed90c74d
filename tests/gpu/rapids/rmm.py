"""As much of RMM as setting a cap takes."""

from types import SimpleNamespace

mr = SimpleNamespace(
    CudaMemoryResource=object,
    LimitingResourceAdaptor=lambda upstream, limit: limit,
    set_current_device_resource=lambda resource: None,
)
