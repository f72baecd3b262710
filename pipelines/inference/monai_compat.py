"""MONAI's classes. Import them from here: `import monai` alone fails with torch 2.16."""

from pipelines.inference.torch_compat import restore_jit_interface

restore_jit_interface()

from monai.networks.blocks.mednext_block import MedNeXtDownBlock
from monai.networks.nets.mednext import MedNeXt
from monai.networks.nets.swin_unetr import PatchMerging, PatchMergingV2, SwinUNETR
from monai.networks.nets.unet import UNet

__all__ = ["MedNeXt", "MedNeXtDownBlock", "PatchMerging", "PatchMergingV2", "SwinUNETR", "UNet"]
