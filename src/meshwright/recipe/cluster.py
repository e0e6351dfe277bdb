"""The `cluster` section: the devices, and how a job reaches them."""

from pydantic import Field

from meshwright.base.launch import Target
from meshwright.recipe.fields import Count, Duration, Section, Word


class ClusterSection(Section):
    backend: str = "local"
    """What starts the job."""
    device: str | None = None
    """A name from the device catalogue. By default this machine's accelerator, else `cpu`."""
    nodes: int | None = Field(None, ge=1, le=100_000)
    """By default one on the local backend, and elsewhere as many as the roles and pools need."""
    gpus_per_node: Count | None = None
    """By default what this machine has or, under a scheduler, the device's usual node."""
    network_gbps: float | None = Field(None, gt=0)
    """Per node and direction, for planning. By default what is usual for the device."""
    account: Word = ""
    """The account or project to charge."""
    queue: Word = ""
    """The queue or partition."""
    walltime: Duration | None = None
    """The job's time limit."""

    def target(self) -> Target:
        return Target(self.backend, self.walltime, account=self.account, queue=self.queue)
