"""Hand-written agents. They see their tasks only through `rlenvs.sampling`."""

from typing import TYPE_CHECKING

import lazy_loader

from rlenvs.agents.base import Agent, Checkpoint
from rlenvs.agents.fsc.agent import FSCGradient
from rlenvs.agents.policy_gradient import PolicyGradient
from rlenvs.agents.solver import solve
from rlenvs.agents.srpg.agent import SRPG, Trial

if TYPE_CHECKING:
    from rlenvs.agents.fit_and_solve import FitAndSolve

__all__ = ["SRPG", "Agent", "Checkpoint", "FSCGradient", "FitAndSolve", "PolicyGradient", "Trial", "solve"]

# It loads on first use, since it imports scipy.
__getattr__, _, _ = lazy_loader.attach(__name__, submod_attrs={"fit_and_solve": ["FitAndSolve"]})
