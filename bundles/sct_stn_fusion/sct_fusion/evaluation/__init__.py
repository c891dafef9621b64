"""How the methods and their rivals score."""

from sct_fusion.evaluation.scorer import Scorer
from sct_fusion.evaluation.trials import Trial, plan_trials

__all__ = ["Scorer", "Trial", "plan_trials"]
