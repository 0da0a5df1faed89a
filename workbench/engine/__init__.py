"""How a stage is run: in a worker process, and through a cache on disk."""

from workbench.engine.cache import Output, digest
from workbench.engine.pool import WORKERS
from workbench.engine.stages import stage
