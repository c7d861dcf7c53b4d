"""Keeps a model's frozen weights in host memory while an engine needs the GPU."""

from torch import UntypedStorage, nn

from rnowflow.modeling.device import release_memory
from rnowflow.modeling.ranks import local


class OffloadedWeights:
    """A host copy of a model's frozen weights, which lets them leave the device and come back.

    The storages are emptied and refilled in place, so every reference to them stays valid, including FSDP's. The
    weights never change, so they are copied to the host only once. An adapter stays on the device.
    """

    def __init__(self, model: nn.Module) -> None:
        frozen = (local(weight).untyped_storage() for weight in model.parameters() if not weight.requires_grad)
        storages = {storage.data_ptr(): storage for storage in frozen if storage.resizable()}
        self._copies = [
            (storage, UntypedStorage(storage.nbytes()).copy_(storage)) for storage in storages.values()
        ]

    def offload(self) -> None:
        for storage, _ in self._copies:
            storage.resize_(0)
        release_memory()

    def restore(self) -> None:
        for storage, copy in self._copies:
            if storage.nbytes() != copy.nbytes():
                storage.resize_(copy.nbytes())
                storage.copy_(copy)
