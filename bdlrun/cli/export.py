"""`bdlrun export`: a run's chains for ArviZ."""

import argparse
from pathlib import Path

from bdlrun.cli.predict import add_network_options
from bdlrun.core.atomic_files import write_atomically
from bdlrun.errors import UsageError
from bdlrun.runs.result import Result


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="bdlrun export",
        description="Write a run's stored draws, sampler statistics and pointwise log-likelihood "
        "as a netCDF file for ArviZ.",
    )
    parser.add_argument("run", type=Path, metavar="RUN", help="the folder of a finished run")
    parser.add_argument("--out", type=Path, metavar="FILE.nc", required=True)
    add_network_options(parser.add_argument)
    options = parser.parse_args(arguments)
    out = options.out.expanduser()
    if out.suffix != ".nc" or out.is_dir():
        raise UsageError(f"--out {out} is no netCDF file. Give a name that ends in .nc.")
    given = {name: getattr(options, name) for name in ("device", "trust_code", "weights")}
    tree = Result.load(options.run).to_arviz(**given)
    # The file is made in memory first, because HDF5 crashes the process when its write fails.
    write_atomically(out, tree.to_netcdf(engine="h5netcdf"))
    print(f"Written to {out}")
    return 0
