"""The fitted model: prediction, storage and export."""

from dasknewton.model.member import Member
from dasknewton.model.model import Model
from dasknewton.model.storage import load_model, save_model

__all__ = ["Member", "Model", "load_model", "save_model"]
