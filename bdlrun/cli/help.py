"""The text of `bdlrun --help`."""

from bdlrun.settings.conf_folder import choices

_GROUPS = ("method", "dataset", "model", "prior", "likelihood", "experiment", "launcher")

_TEXT = """\
bdlrun: how close does an affordable method get to a network's true posterior, and at what cost?

Usage
  bdlrun [KEY=VALUE ...]          make a run, resume it, or show it again
  bdlrun -m KEY=A,B ...           a sweep: a run for each combination, then one table
  bdlrun resume RUN               go on with a stopped run of any release, in its folder
  bdlrun compare [KEY=VALUE ...]  all methods at one budget: a ranked table and cost curves
  bdlrun suite [--methods A,B]    the same on ten small problems whose posteriors are known
  bdlrun predict RUN INPUT        a stored posterior on new inputs
  bdlrun score FILE [KEY=VALUE]   a run, or another tool's predictions, against a reference
  bdlrun score RUN --on FILE      a stored posterior on other labelled rows
  bdlrun export RUN --out F.nc    the chains for ArviZ
  bdlrun table DIR...             runs side by side
  bdlrun pool RUN... --out DIR    several runs as one posterior
  bdlrun paper [NAME]             regenerate a table or figure of the papers
  bdlrun fetch DATASET...         download ahead of a sweep

Examples
  bdlrun                          SAE on digits, scored against HMC; needs no network
  bdlrun method=gibbs dataset=mnist
  bdlrun method=sae dataset=dermamnist method.budget=200
  bdlrun dataset=table dataset.path=houses.csv dataset.target=price
  bdlrun -m method=ae,sae seed=0,1,2

Choices (the model, prior and settings follow the dataset unless you set them)
{groups}

Common keys
  seed=0  prior.variance=V  method.budget=PASSES  method.sweeps=N  dataset.train_size=ROWS
  reference=auto|none|published|hmc|checked|PATH  device=auto|cpu|cuda|cuda:N|mps    threads=N
  data_dir=DIR  run_dir=DIR  restart=true  continue_from=RUN

Add --cfg job to any run to see all of its keys and values. --hydra-help lists Hydra's own flags.
Exit status: 0 on success, 2 for a mistake in the command or its input, 1 otherwise."""


def help_text() -> str:
    return _TEXT.format(groups="\n".join(f"  {g:<11} {', '.join(choices(g))}" for g in _GROUPS))
