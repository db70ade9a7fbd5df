"""What the user says about a file, and how they would say more."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    sheet: str | None = None
    header: str = "auto"
    encoding: str = "auto"
    verbatim: bool = False
    # How an option is given: "dataset.{}={}" or "--{} {}". Empty where the file has none.
    spelling: str = ""
    sheet_key: str = "sheet"

    def remedy(self, option: str, *values: str) -> str:
        if not self.spelling:
            return "Save it as CSV in UTF-8, with a row of column names and plain numbers."
        return f"Add {' or '.join(self.spelling.format(option, value) for value in values)}."
