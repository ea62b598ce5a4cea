"""What a recipe for a language model needs: prompts, a model, sampling, rewards and a run."""

from rlloss.recipes.parts.language.config import LanguageConfig
from rlloss.recipes.parts.language.models import make_policy
from rlloss.recipes.parts.language.rewards import names_the_answer
from rlloss.recipes.parts.language.run import LanguageRun

__all__ = ["LanguageConfig", "LanguageRun", "make_policy", "names_the_answer"]
