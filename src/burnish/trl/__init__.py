"""TRL's trainers and configs, on Burnish. A script changes only its import. See docs/trl.md."""

from burnish.trl.configs import DPOConfig, GRPOConfig, SFTConfig
from burnish.trl.trainers import DPOTrainer, GRPOTrainer, SFTTrainer

__all__ = ["DPOConfig", "DPOTrainer", "GRPOConfig", "GRPOTrainer", "SFTConfig", "SFTTrainer"]
