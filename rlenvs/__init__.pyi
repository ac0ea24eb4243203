from . import agents as agents
from . import analysis as analysis
from . import benchmarks as benchmarks
from . import checks as checks
from . import exact as exact
from . import sampling as sampling
from . import sb3 as sb3
from . import wrappers as wrappers
from .envs.parallel import FiniteParallelEnv as FiniteParallelEnv
from .envs.single import FiniteEnv as FiniteEnv
from .envs.vector import FiniteVectorEnv as FiniteVectorEnv
from .model import Concave as Concave
from .model import FiniteModel as FiniteModel
from .model import Outcome as Outcome
from .model import model_from_arrays as model_from_arrays
from .model import model_from_env as model_from_env
from .model import model_from_rules as model_from_rules
from .modelfile import load_model as load_model
from .policies import Controller as Controller
from .policies import TabularPolicy as TabularPolicy
from .registry import aec_env as aec_env
from .registry import parallel_env as parallel_env
from .registry import register as register

__version__: str
