from bdlrun.core.loaders import LoadedRows, load_rows

__all__ = ["LoadedRows", "load_rows"]
