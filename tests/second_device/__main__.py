"""Makes every call of the library on the pretend GPU, with the models given as arguments."""

import sys

import pytest
import safetensors.torch
import torch

from acclimate import Adapter
from acclimate.engines import eager, runner
from acclimate.imaging import device_crops
from acclimate.streams import factory
from tests.every_call import check_against_the_cpu
from tests.second_device import DEVICE, waits
from tests.toy import clustered

with pytest.raises(RuntimeError, match="same device"):
    torch.ones(2, device=DEVICE) + torch.ones(2)

factory.choose_device = torch.device
eager._IMAGES_A_PASS[DEVICE.type] = eager._IMAGES_A_PASS["cuda"]
runner.upload = device_crops.upload = torch.Tensor.to
# safetensors asks for data pointers before it copies to the host.
save = safetensors.torch.save
safetensors.torch.save = lambda tensors: save({name: t.cpu() for name, t in tensors.items()})

check_against_the_cpu(*sys.argv[1:3], str(DEVICE))


def count_waits():
    """For each request of a stream that comes to skip the extractor."""
    adapter = Adapter(sys.argv[3], generic=sys.argv[4], device=str(DEVICE), precision="fp32")
    for start in range(0, 512, 32):
        waits.clear()
        adapter.predict(clustered(range(start, start + 32)))
        yield len(waits)
    assert adapter.describe().signals.skipped_share


assert set(count_waits()) == {1, 2}
factory._MOST_ROWS_ON_THE_HOST = 0
assert min(count_waits()) > 10
