"""How a stage is run: in a worker process, and through a cache on disk."""

from workbench.engine.cache import Output, digest
from workbench.engine.stages import stage
from workbench.engine.worker import WORKERS
