# The public names. `__init__.py` reads this file, and imports each name when it is first used.
# `X as X` tells type checkers that the name is exported. A comment that starts with `##` is a
# heading of docs/python-api.md, which `python -m meshwright.views.api_reference` writes.
# ruff: noqa: I001

# ## Speed up a job that you have
from meshwright.experiments.advice.advising import advise_job as advise_job
from meshwright.experiments.advice.advising import advise_on_report as advise_on_report
from meshwright.experiments.advice.job_advice import JobAdvice as JobAdvice
from meshwright.runs.user_jobs.recipe_writing import write_recipe_for as write_recipe_for

# ## Describe a job
from meshwright.spec.catalogue import resolve_model as resolve_model
from meshwright.spec.cluster import Cluster as Cluster
from meshwright.spec.cluster import Device as Device
from meshwright.spec.devices import find_device as find_device
from meshwright.spec.job import Job as Job
from meshwright.spec.layout import Pin as Pin
from meshwright.spec.model import Model as Model
from meshwright.spec.options import Batch as Batch

# ## Plan and budget
from meshwright.plan.planner import plan_job as plan_job
from meshwright.plan.planner import plan_table as plan_table
from meshwright.plan.table import CostTable as CostTable
from meshwright.plan.table_file import read_table as read_table
from meshwright.runs.budget import Budget as Budget
from meshwright.runs.budget import Forecast as Forecast
from meshwright.runs.budget import forecast_run as forecast_run
from meshwright.runs.budget import throughput as throughput
from meshwright.runs.deadline import plan_for_deadline as plan_for_deadline
from meshwright.runs.planning import Request as Request
from meshwright.runs.planning import compare_sizes as compare_sizes
from meshwright.runs.planning import export_plan as export_plan
from meshwright.runs.tuning import numerics_options as numerics_options
from meshwright.spec.layout import Layout as Layout
from meshwright.spec.placement import Plan as Plan
from meshwright.spec.plan_file import load_plan as load_plan

# ## Estimate and calibrate
from meshwright.cost.estimate import estimate as estimate
from meshwright.cost.layouts import Layouts as Layouts
from meshwright.experiments.calibrating import calibrate_from as calibrate_from
from meshwright.runs.estimating import Breakdown as Breakdown
from meshwright.runs.estimating import break_down as break_down
from meshwright.runs.user_jobs.reading import read_job as read_job
from meshwright.runs.user_jobs.user_job import UserJob as UserJob
from meshwright.spec.profile import Profile as Profile

# ## Run a recipe
from meshwright.recipe.load import ParsedRecipe as ParsedRecipe
from meshwright.recipe.load import Resolved as Resolved
from meshwright.recipe.load import read_recipe as read_recipe
from meshwright.runs.start import dry_run as dry_run
from meshwright.runs.start import run_recipe as run_recipe

# ## Manage runs
from meshwright.agent.leases import Lease as Lease
from meshwright.agent.leases import lease as lease
from meshwright.base.launch import Launch as Launch
from meshwright.base.launch import LaunchRole as LaunchRole
from meshwright.base.rundir import RunDir as RunDir
from meshwright.base.rundir import find_run as find_run
from meshwright.remote.mirror import fetch_run as fetch_run
from meshwright.runs.control import cancel as cancel
from meshwright.runs.control import resume as resume
from meshwright.runs.control import undo as undo
from meshwright.runs.follow import follow as follow
from meshwright.runs.state import Status as Status
from meshwright.runs.state import read_status as read_status
from meshwright.runs.state import read_statuses as read_statuses
from meshwright.runs.submit import submit as submit

# ## Report and sweep
from meshwright.experiments.best import plan_best as plan_best
from meshwright.experiments.best import run_best as run_best
from meshwright.experiments.fit import plan_fit as plan_fit
from meshwright.experiments.fit import run_fit as run_fit
from meshwright.experiments.sweep import run_sweep as run_sweep
from meshwright.report.load import Report as Report
from meshwright.report.load import load_report as load_report
from meshwright.report.gating import gate_report as gate_report
from meshwright.measure.gate import Limits as Limits
from meshwright.views.any_page import html_page as html_page

# ## Parts of the `rl` engine
from meshwright.spec.pkpo import allowed_k as allowed_k
from meshwright.spec.pkpo import explain_k as explain_k
from meshwright.workloads.advantages import annealed_mix as annealed_mix
from meshwright.workloads.advantages import dr_grpo as dr_grpo
from meshwright.workloads.advantages import grpo as grpo
from meshwright.workloads.advantages import pkpo as pkpo
from meshwright.workloads.generation import generate as generate
from meshwright.workloads.rewards import RewardFunction as RewardFunction
from meshwright.workloads.updates import update_policy as update_policy

# ## Parts of the `evolve` engine
from meshwright.engines.evolve.scoring import score_programs as score_programs
from meshwright.engines.evolve.settings import read_settings as read_settings
from meshwright.engines.evolve.tasks import load_task as load_task
from meshwright.recipe.parse import parse_yaml as parse_yaml
from meshwright.recipe.tree import typed as typed
from meshwright.workloads.evolve.credit import step_advantages as step_advantages
from meshwright.workloads.evolve.search import in_thread as in_thread
from meshwright.workloads.evolve.session import run_search as run_search
from meshwright.workloads.evolve.talk import Reply as Reply

# ## Add an engine, a backend or a log format
from meshwright.backends.interface import Backend as Backend
from meshwright.backends.interface import Scheduler as Scheduler
from meshwright.backends.interface import Submission as Submission
from meshwright.engines import find_engine as find_engine
from meshwright.engines.exporter import Exporter as Exporter
from meshwright.engines.interface import Command as Command
from meshwright.engines.interface import Engine as Engine
from meshwright.engines.interface import Export as Export
from meshwright.measure.dialect import Dialect as Dialect
from meshwright.spec.space import Space as Space

# ## Errors
from meshwright.base.errors import InputError as InputError
from meshwright.base.errors import MeshwrightError as MeshwrightError

__version__: str
