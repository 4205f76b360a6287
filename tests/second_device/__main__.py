"""Makes every call of the library on the pretend GPU, with the models given as arguments."""

import sys

import pytest
import safetensors.torch
import torch

from acclimate.engines import eager, runner
from acclimate.imaging import device_crops
from acclimate.streams import factory
from tests.every_call import check_against_the_cpu
from tests.second_device import DEVICE

with pytest.raises(RuntimeError, match="same device"):
    torch.ones(2, device=DEVICE) + torch.ones(2)

factory.choose_device = torch.device
eager._IMAGES_A_PASS[DEVICE.type] = eager._IMAGES_A_PASS["cuda"]
runner.upload = device_crops.upload = torch.Tensor.to
# safetensors asks for data pointers before it copies to the host.
save = safetensors.torch.save
safetensors.torch.save = lambda tensors: save({name: t.cpu() for name, t in tensors.items()})

check_against_the_cpu(*sys.argv[1:], str(DEVICE))
