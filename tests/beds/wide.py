from beds.fixtures import _fixture
from beds.slurm import WideSlurmBed

wide_slurm = _fixture("wide_slurm", WideSlurmBed, "module")
