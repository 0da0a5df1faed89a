"""What is kept on disk: runs, archives of them, the folder that a run is saved to, and the notebooks."""

from workbench.workspace.run import Run
from workbench.workspace.store import Session, Store
