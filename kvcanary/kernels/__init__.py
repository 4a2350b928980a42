"""The Triton kernels, one operation a file. Importing this imports Triton, which fixes its mode for the process."""

from ..plans import VerifyPlan, WritePlan
from .plan import launch_plan_offsets_kernel

__all__ = ["VerifyPlan", "WritePlan", "launch_plan_offsets_kernel"]
