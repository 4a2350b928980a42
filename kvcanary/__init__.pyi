from . import engine as engine
from . import integrations as integrations
from . import kernels as kernels
from . import reference as reference
from . import simulator as simulator
from . import transport as transport
from .batch import Batch as Batch
from .batch import StateBatch as StateBatch
from .canary import Canary as Canary
from .capacities import CanaryLaunchCapacities as CanaryLaunchCapacities
from .digest import PrefixTracker as PrefixTracker
from .digest import prefix_digest as prefix_digest
from .kv_view import KVView as KVView
from .report import Report as Report
from .violations import CanaryViolation as CanaryViolation
from .violations import Reason as Reason
from .violations import Violation as Violation

__version__: str
