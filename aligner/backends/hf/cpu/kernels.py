"""When the CPU kernels can be used."""

import torch

from aligner.distributed.device import ComputeDevice


def available_on(compute: ComputeDevice) -> bool:
    if compute.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    return compute.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()
