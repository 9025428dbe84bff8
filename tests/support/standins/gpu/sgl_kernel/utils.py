import torch


def is_arch_support_pdl():
    return torch.cuda.get_device_capability()[0] >= 9
